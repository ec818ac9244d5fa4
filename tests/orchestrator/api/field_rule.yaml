# What must become of each field, kind and enum value of the official clients' request types. Model-labelled.
#   honoured: it changes what the engine is asked, or the answer
#   refused:  400
#   accepted: 200 and no change. A hint, an id, a default, or another way to say the same thing.
# `a<kind>.b=value` is the field b, with that value, in an a of that type or role.
# Images are refused here, as the model has no vision tower. test_images.py has them for one that does.

completions:
  honoured: >
    echo frequency_penalty logit_bias logprobs max_tokens n presence_penalty prompt seed stop stream=True
    stream_options.include_usage temperature top_p
  refused: >
    best_of suffix
  accepted: >
    stream_options stream_options.include_obfuscation user

chat:
  honoured: >
    allowed_tools.mode=required content<refusal>.refusal content<text>.text custom.description custom.format<grammar>
    custom.input custom.name frequency_penalty function.arguments function.description function.name function.parameters
    function.strict grammar.definition grammar.syntax=regex logit_bias logprobs max_completion_tokens max_tokens
    messages<assistant> messages<assistant>.content messages<assistant>.content<refusal>
    messages<assistant>.content<text> messages<assistant>.refusal messages<assistant>.tool_calls<custom>
    messages<assistant>.tool_calls<function> messages<developer> messages<developer>.content messages<system>
    messages<system>.content messages<tool> messages<tool>.content messages<user> messages<user>.content n
    parallel_tool_calls presence_penalty reasoning_effort=high reasoning_effort=low reasoning_effort=max
    reasoning_effort=medium reasoning_effort=minimal reasoning_effort=none reasoning_effort=xhigh
    response_format<json_object> response_format<json_schema> seed stop stream=True stream_options.include_usage
    temperature tool_choice<allowed_tools> tool_choice<custom> tool_choice<function> tool_choice=none
    tool_choice=required tools<custom> tools<function> top_logprobs top_p
  refused: >
    audio function_call functions messages<assistant>.audio messages<assistant>.function_call messages<function>
    messages<user>.content<file> messages<user>.content<image_url> messages<user>.content<input_audio> modalities=audio
    moderation web_search_options
  accepted: >
    content<text>.prompt_cache_breakpoint custom.format<text> function_call=auto function_call=none
    json_schema.description json_schema.name json_schema.strict messages<assistant>.name
    messages<developer>.content<text> messages<developer>.name messages<system>.content<text> messages<system>.name
    messages<tool>.content<text> messages<tool>.tool_call_id messages<user>.content<text> messages<user>.name metadata
    modalities=text prediction<content> prediction<content>.content prediction<content>.content<text>
    prompt_cache_breakpoint.ttl=12h prompt_cache_breakpoint.ttl=30m prompt_cache_key prompt_cache_options
    prompt_cache_options.mode=explicit prompt_cache_options.mode=implicit prompt_cache_options.ttl=30m
    prompt_cache_retention=24h prompt_cache_retention=in_memory response_format<text> safety_identifier
    service_tier=auto service_tier=default service_tier=fast service_tier=flex service_tier=priority service_tier=scale
    store stream_options stream_options.include_obfuscation tool_calls<custom>.id tool_calls<function>.id
    tool_choice=auto user verbosity=high verbosity=low verbosity=medium

responses:
  honoured: >
    content<input_text>.text content<output_text>.text content<reasoning_text>.text content<refusal>.refusal
    format<grammar>.definition format<grammar>.syntax=regex include=reasoning.encrypted_content input
    input<additional_tools> input<additional_tools>.tools<custom> input<additional_tools>.tools<namespace>
    input<custom_tool_call> input<custom_tool_call>.input input<custom_tool_call>.name input<custom_tool_call>.namespace
    input<custom_tool_call_output> input<custom_tool_call_output>.output input<function_call>
    input<function_call>.arguments input<function_call>.name input<function_call>.namespace input<function_call_output>
    input<function_call_output>.output input<message> input<message>.content input<message>.role=assistant
    input<message>.role=developer input<message>.role=system input<reasoning> instructions max_output_tokens
    output<input_text>.text parallel_tool_calls reasoning.context=all_turns reasoning.context=current_turn
    reasoning.effort=high reasoning.effort=low reasoning.effort=max reasoning.effort=medium reasoning.effort=minimal
    reasoning.effort=none reasoning.effort=xhigh stream=True summary<summary_text>.text temperature
    text.format<json_object> text.format<json_schema> tool_choice<allowed_tools>
    tool_choice<allowed_tools>.mode=required tool_choice<custom> tool_choice<custom>.name tool_choice<function>
    tool_choice<function>.name tool_choice=none tool_choice=required tools<custom> tools<custom>.description
    tools<custom>.format<grammar> tools<custom>.name tools<function> tools<function>.description tools<function>.name
    tools<function>.parameters tools<function>.strict tools<namespace> tools<namespace>.description
    tools<namespace>.name tools<namespace>.tools<custom> top_p
  refused: >
    background background_options.continuation_id context_management conversation experimental.persistent
    include=message.output_text.logprobs input<additional_tools>.tools<apply_patch>
    input<additional_tools>.tools<code_interpreter> input<additional_tools>.tools<computer>
    input<additional_tools>.tools<computer_use_preview> input<additional_tools>.tools<file_search>
    input<additional_tools>.tools<image_generation> input<additional_tools>.tools<local_shell>
    input<additional_tools>.tools<mcp> input<additional_tools>.tools<programmatic_tool_calling>
    input<additional_tools>.tools<shell> input<additional_tools>.tools<tool_search>
    input<additional_tools>.tools<web_search> input<additional_tools>.tools<web_search_preview> input<apply_patch_call>
    input<apply_patch_call_output> input<clock_call> input<clock_call_output> input<code_interpreter_call>
    input<compaction> input<compaction_trigger> input<computer_call> input<computer_call_output>
    input<configuration_update> input<current_time_reminder> input<custom_tool_call_output>.output<input_audio>
    input<custom_tool_call_output>.output<input_file> input<custom_tool_call_output>.output<input_image>
    input<file_search_call> input<function_call_output>.output<input_audio>
    input<function_call_output>.output<input_file> input<function_call_output>.output<input_image>
    input<image_generation_call> input<item_reference> input<local_shell_call> input<local_shell_call_output>
    input<mcp_approval_request> input<mcp_approval_response> input<mcp_call> input<mcp_list_tools>
    input<message>.content<input_audio> input<message>.content<input_file> input<message>.content<input_image>
    input<message>.content<input_video_reference> input<program> input<program_output> input<reasoning_deadline>
    input<shell_call> input<shell_call_output> input<tool_search_call> input<tool_search_output>
    input<video_metadata_call> input<video_metadata_call_output> input<video_read_call> input<video_read_call_output>
    input<web_search_call> moderation previous_response_id prompt prompt_cache_options.prewarm reasoning.mode
    reasoning.mode=pro tool_choice<apply_patch> tool_choice<file_search> tool_choice<mcp>
    tool_choice<programmatic_tool_calling> tool_choice<shell> tools<apply_patch> tools<clock> tools<code_interpreter>
    tools<computer> tools<computer_use_preview> tools<custom>.allowed_callers=programmatic tools<file_search>
    tools<function>.allowed_callers=programmatic tools<image_generation> tools<local_shell> tools<mcp>
    tools<programmatic_tool_calling> tools<shell> tools<tool_search> tools<video_read> tools<web_search>
    tools<web_search_preview> top_logprobs
  accepted: >
    access_programs access_programs.cyber=daybreak_blue access_programs.cyber=daybreak_red
    access_programs.cyber=standard annotations<container_file_citation>.container_id
    annotations<container_file_citation>.file_id annotations<container_file_citation>.filename
    annotations<file_citation>.file_id annotations<file_citation>.filename annotations<file_path>.file_id
    annotations<url_citation>.title annotations<url_citation>.url background_options
    background_options.completion_window=2h background_options.completion_window=8h
    background_options.completion_window=soonest caller<program>.caller_id content<input_text>.prompt_cache_breakpoint
    content<output_text>.annotations<container_file_citation> content<output_text>.annotations<file_path>
    content<output_text>.annotations<url_citation> content<output_text>.logprobs format<json_schema>.description
    format<json_schema>.name format<json_schema>.strict image image.context_compression=auto
    image.context_compression=disabled image.context_compression=enabled include=code_interpreter_call.outputs
    include=computer_call_output.output.image_url include=file_search_call.results include=message.input_image.image_url
    include=web_search_call.action.sources include=web_search_call.results input<additional_tools>.id
    input<custom_tool_call>.async input<custom_tool_call>.call_id input<custom_tool_call>.caller<direct>
    input<custom_tool_call>.caller<program> input<custom_tool_call>.id input<custom_tool_call_output>.call_id
    input<custom_tool_call_output>.caller<direct> input<custom_tool_call_output>.caller<program>
    input<custom_tool_call_output>.id input<custom_tool_call_output>.output<input_text>
    input<custom_tool_call_output>.status=completed input<custom_tool_call_output>.status=in_progress
    input<custom_tool_call_output>.status=incomplete input<function_call>.async input<function_call>.call_id
    input<function_call>.caller<direct> input<function_call>.caller<program> input<function_call>.id
    input<function_call>.status=completed input<function_call>.status=in_progress input<function_call>.status=incomplete
    input<function_call_output>.call_id input<function_call_output>.caller<direct>
    input<function_call_output>.caller<program> input<function_call_output>.id input<function_call_output>.name
    input<function_call_output>.namespace input<function_call_output>.output<input_text>
    input<function_call_output>.status=completed input<function_call_output>.status=in_progress
    input<function_call_output>.status=incomplete input<message>.content<input_text> input<message>.content<refusal>
    input<message>.id input<message>.phase=commentary input<message>.phase=final_answer input<message>.status=completed
    input<message>.status=in_progress input<message>.status=incomplete input<reasoning>.content<reasoning_text>
    input<reasoning>.encrypted_content input<reasoning>.id input<reasoning>.status=completed
    input<reasoning>.status=in_progress input<reasoning>.status=incomplete logprobs.token max_tool_calls metadata
    output<input_text>.prompt_cache_breakpoint prompt_cache_breakpoint.ttl=12h prompt_cache_breakpoint.ttl=30m
    prompt_cache_key prompt_cache_options prompt_cache_options.comparison_response_id prompt_cache_options.mode=explicit
    prompt_cache_options.mode=implicit prompt_cache_options.ttl=12h prompt_cache_options.ttl=30m
    prompt_cache_retention=24h prompt_cache_retention=in_memory reasoning reasoning.context=auto reasoning.experimental
    reasoning.generate_summary=auto reasoning.generate_summary=concise reasoning.generate_summary=detailed
    reasoning.mode=standard reasoning.summary=auto reasoning.summary=concise reasoning.summary=detailed
    safety_identifier service_tier=auto service_tier=default service_tier=fast service_tier=flex service_tier=priority
    service_tier=scale service_tier=ultrafast storage_routing storage_routing.routing_key store stream_options
    stream_options.include_obfuscation text text.format<text> text.verbosity=high text.verbosity=low
    text.verbosity=medium tool_choice=auto tools<custom>.allowed_callers=direct tools<custom>.async
    tools<custom>.defer_loading tools<custom>.format<text> tools<function>.allowed_callers=direct tools<function>.async
    tools<function>.defer_loading tools<function>.output_schema top_logprobs.token truncation=auto truncation=disabled
    user

messages:
  honoured: >
    content<text>.text content<thinking>.thinking content<tool_addition>.tool<tool_definition>
    content<tool_reference>.tool_name content<tool_result>.content content<tool_result>.content<text>
    content<tool_result>.content<tool_reference> content<tool_result>.is_error content<tool_result>.status=failed
    content<tool_use>.name definition<custom>.description definition<custom>.input_examples
    definition<custom>.input_schema definition<custom>.name definition<custom>.strict input_schema<object>.properties
    input_schema<object>.required max_tokens messages<assistant> messages<assistant>.content
    messages<assistant>.content<redacted_thinking> messages<assistant>.content<thinking>
    messages<assistant>.content<tool_addition> messages<assistant>.content<tool_removal>
    messages<assistant>.content<tool_use> messages<system> messages<system>.clear_at=next_user_message
    messages<system>.content messages<system>.content<tool_addition> messages<system>.content<tool_removal>
    messages<user> messages<user>.content messages<user>.content<tool_addition> messages<user>.content<tool_removal>
    messages<user>.content<tool_result> output_config.effort=high output_config.effort=low output_config.effort=max
    output_config.effort=medium output_config.effort=xhigh output_config.format<json_schema> stop_sequences stream=True
    system system<text> system<text>.text thinking<adaptive> thinking<adaptive>.display=omitted thinking<disabled>
    thinking<enabled> thinking<enabled>.display=omitted tool_choice<any> tool_choice<any>.disable_parallel_tool_use
    tool_choice<auto>.disable_parallel_tool_use tool_choice<none> tool_choice<tool> tool_choice<tool>.name tools<custom>
    tools<custom>.defer_loading tools<custom>.description tools<custom>.input_examples tools<custom>.input_schema
    tools<custom>.name tools<custom>.strict
  refused: >
    compaction<summarize> container container.id container.skills<anthropic>
    content<tool_addition>.tool<mcp_tool_reference> content<tool_addition>.tool<mcp_toolset_reference>
    content<tool_removal>.tool<mcp_tool_reference> content<tool_removal>.tool<mcp_toolset_reference>
    content<tool_result>.content<browser_state> content<tool_result>.content<document>
    content<tool_result>.content<image> content<tool_result>.content<search_result> content<tool_result>.status=running
    context_management.edits<clear_thinking_20251015> context_management.edits<clear_tool_uses_20250919>
    context_management.edits<compact_20260112> definition<custom>.allowed_callers=code_execution_20250825
    definition<custom>.allowed_callers=code_execution_20260120
    definition<custom>.allowed_callers=code_execution_20260521 mcp_servers<url> messages<assistant>.content
    messages<assistant>.content<advisor_tool_result> messages<assistant>.content<bash_code_execution_tool_result>
    messages<assistant>.content<code_execution_tool_result> messages<assistant>.content<compaction>
    messages<assistant>.content<container_upload> messages<assistant>.content<document>
    messages<assistant>.content<fallback> messages<assistant>.content<image>
    messages<assistant>.content<mcp_tool_listing> messages<assistant>.content<mcp_tool_result>
    messages<assistant>.content<mcp_tool_use> messages<assistant>.content<search_result>
    messages<assistant>.content<server_tool_use> messages<assistant>.content<text_editor_code_execution_tool_result>
    messages<assistant>.content<tool_result> messages<assistant>.content<tool_search_tool_result>
    messages<assistant>.content<web_fetch_tool_result> messages<assistant>.content<web_search_tool_result>
    messages<user>.content messages<user>.content<advisor_tool_result>
    messages<user>.content<bash_code_execution_tool_result> messages<user>.content<code_execution_tool_result>
    messages<user>.content<compaction> messages<user>.content<container_upload> messages<user>.content<document>
    messages<user>.content<fallback> messages<user>.content<image> messages<user>.content<mcp_tool_listing>
    messages<user>.content<mcp_tool_result> messages<user>.content<mcp_tool_use>
    messages<user>.content<redacted_thinking> messages<user>.content<search_result>
    messages<user>.content<server_tool_use> messages<user>.content<text_editor_code_execution_tool_result>
    messages<user>.content<thinking> messages<user>.content<tool_search_tool_result> messages<user>.content<tool_use>
    messages<user>.content<web_fetch_tool_result> messages<user>.content<web_search_tool_result> resumption<enabled>
    thinking<between_tools> thread<continue> thread<create> tool<tool_definition>.definition<advisor_20260301>
    tool<tool_definition>.definition<bash_20241022> tool<tool_definition>.definition<bash_20250124>
    tool<tool_definition>.definition<browser_toolset_20260801> tool<tool_definition>.definition<code_execution_20250522>
    tool<tool_definition>.definition<code_execution_20250825> tool<tool_definition>.definition<code_execution_20260120>
    tool<tool_definition>.definition<code_execution_20260521> tool<tool_definition>.definition<computer_20241022>
    tool<tool_definition>.definition<computer_20250124> tool<tool_definition>.definition<computer_20251124>
    tool<tool_definition>.definition<computer_toolset_20260801> tool<tool_definition>.definition<mcp_toolset>
    tool<tool_definition>.definition<memory_20250818> tool<tool_definition>.definition<text_editor_20241022>
    tool<tool_definition>.definition<text_editor_20250124> tool<tool_definition>.definition<text_editor_20250429>
    tool<tool_definition>.definition<text_editor_20250728>
    tool<tool_definition>.definition<tool_search_tool_bm25_20251119>
    tool<tool_definition>.definition<tool_search_tool_regex_20251119> tool<tool_definition>.definition<wait_20261101>
    tool<tool_definition>.definition<web_fetch_20250910> tool<tool_definition>.definition<web_fetch_20260209>
    tool<tool_definition>.definition<web_fetch_20260309> tool<tool_definition>.definition<web_fetch_20260318>
    tool<tool_definition>.definition<web_search_20250305> tool<tool_definition>.definition<web_search_20260209>
    tool<tool_definition>.definition<web_search_20260318> tools<advisor_20260301> tools<bash_20241022>
    tools<bash_20250124> tools<browser_toolset_20260801> tools<code_execution_20250522> tools<code_execution_20250825>
    tools<code_execution_20260120> tools<code_execution_20260521> tools<computer_20241022> tools<computer_20250124>
    tools<computer_20251124> tools<computer_toolset_20260801> tools<custom>.allowed_callers=code_execution_20250825
    tools<custom>.allowed_callers=code_execution_20260120 tools<custom>.allowed_callers=code_execution_20260521
    tools<mcp_toolset> tools<memory_20250818> tools<text_editor_20241022> tools<text_editor_20250124>
    tools<text_editor_20250429> tools<text_editor_20250728> tools<tool_search_tool_bm25_20251119>
    tools<tool_search_tool_regex_20251119> tools<wait_20261101> tools<web_fetch_20250910> tools<web_fetch_20260209>
    tools<web_fetch_20260309> tools<web_fetch_20260318> tools<web_search_20250305> tools<web_search_20260209>
    tools<web_search_20260318>
  accepted: >
    billing_policy<billing_policy> billing_policy<billing_policy>.bill_to=self
    billing_policy<billing_policy>.bill_to=user_profile block_binding.prefix_mismatch_behavior=drop_block
    block_binding.prefix_mismatch_behavior=error cache_control<ephemeral> cache_control<ephemeral>.ttl=1h
    cache_control<ephemeral>.ttl=5m caller<code_execution_20250825>.tool_id caller<code_execution_20260120>.tool_id
    citations<char_location>.cited_text citations<char_location>.document_title
    citations<content_block_location>.cited_text citations<content_block_location>.document_title
    citations<page_location>.cited_text citations<page_location>.document_title
    citations<search_result_location>.cited_text citations<search_result_location>.source
    citations<search_result_location>.title citations<web_search_result_location>.cited_text
    citations<web_search_result_location>.encrypted_index citations<web_search_result_location>.title
    citations<web_search_result_location>.url container content<redacted_thinking>.data
    content<text>.cache_control<ephemeral> content<text>.citations<char_location>
    content<text>.citations<content_block_location> content<text>.citations<page_location>
    content<text>.citations<search_result_location> content<text>.citations<web_search_result_location>
    content<thinking>.signature content<tool_addition>.cache_control<ephemeral>
    content<tool_reference>.cache_control<ephemeral> content<tool_removal>.cache_control<ephemeral>
    content<tool_result>.cache_control<ephemeral> content<tool_result>.status=completed content<tool_result>.tool_use_id
    content<tool_result>.toolset_name content<tool_use>.cache_control<ephemeral>
    content<tool_use>.caller<code_execution_20250825> content<tool_use>.caller<code_execution_20260120>
    content<tool_use>.caller<direct> content<tool_use>.id content<tool_use>.toolset_name context_management
    definition<custom>.allowed_callers=direct definition<custom>.cache_control<ephemeral>
    definition<custom>.defer_loading definition<custom>.eager_input_streaming diagnostics
    diagnostics.previous_message_id fallback_credit_token fallback_credit_token.mode=best_effort
    fallback_credit_token.mode=strict fallback_credit_token.token fallbacks fallbacks=default inference_geo
    messages<assistant>.content<text> messages<system>.clear_at=never messages<system>.content<text>
    messages<system>.output_config messages<user>.content<text> metadata metadata.user_id output_config
    output_config.task_budget<tokens> resumption<disabled> server_timeout_minutes service_tier=auto
    service_tier=standard_only speed=fast speed=standard system<text>.cache_control<ephemeral>
    system<text>.citations<char_location> system<text>.citations<content_block_location>
    system<text>.citations<page_location> system<text>.citations<search_result_location>
    system<text>.citations<web_search_result_location> task_budget<tokens>.remaining thinking<adaptive>.block_binding
    thinking<adaptive>.display=summarized thinking<adaptive>.display=titles thinking<adaptive>.display=updates
    thinking<enabled>.block_binding thinking<enabled>.display=summarized thinking<enabled>.display=titles
    thinking<enabled>.display=updates tool<tool_reference>.name tool_choice<auto>
    tool_choice<tool>.disable_parallel_tool_use tools<custom>.allowed_callers=direct
    tools<custom>.cache_control<ephemeral> tools<custom>.eager_input_streaming
