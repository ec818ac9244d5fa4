# The settings of xpuray.service, as /etc/xpuray/serve.yaml. docs/settings.md lists them all.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tensor-parallel-size: 1
pipeline-parallel-size: 1
host: 127.0.0.1
port: 8000
# allowed-hosts: [llm.example]   # the name of a proxy in front, if there is no API key
