# serve run deploy/app.py
#
# Name the model under "args", beside any other key from docs/settings.md.
# For several models, give a "models" list there instead, as in docs/several-models.md.
# A host other than loopback needs an API key. docs/deploy.md says where it goes.
#
# Serve reads this file as YAML, whatever its name. Keep it to `#` comments and this one literal, made of
# strings, numbers, True, False, lists and dicts, which mean the same in both languages.
{
    "proxy_location": "HeadOnly",
    "http_options": {"host": "127.0.0.1", "port": 8000},
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
    "applications": [
        {
            "name": "xpuray",
            "import_path": "xpuray.app:build",
            "args": {
                "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "tensor_parallel_size": 1,
                "pipeline_parallel_size": 1,
            },
        },
    ],
}
