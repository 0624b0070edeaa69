"""Parameters of OpenAI, llama-server and vLLM that would change the answer, and that kvrelay does not have."""

import json
from collections.abc import Mapping

from kvrelay_coordinator.api.http.fields import Json, invalid

# For each name, the values that change nothing. Null never does.
Neutral = Mapping[str, tuple[object, ...]]

_OPENAI: Neutral = {
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_LLAMA_SERVER: Neutral = {
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (64,),
    "samplers": ([],),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_VLLM: Neutral = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": ("",),
    "documents": ([],),
    "guided_choice": (),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": ({},),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_EVERYWHERE = {**_OPENAI, **_LLAMA_SERVER, **_VLLM}

IN_CHATS: Neutral = {**_EVERYWHERE, "add_generation_prompt": (True,), "add_special_tokens": (False,)}
IN_COMPLETIONS: Neutral = {
    **_EVERYWHERE,
    "add_special_tokens": (True,),
    "continue_final_message": (False,),
    "reasoning_effort": (),
    "tools": ([],),
    "top_logprobs": (0,),
}
# vLLM's clients say so twice.
IN_CONTINUED_CHATS: Neutral = {**IN_CHATS, "add_generation_prompt": (False, True)}
_ONE_PLAIN_ANSWER: Neutral = {**IN_CHATS, "n": (1,), "n_cmpl": (1,), "logprobs": (False,), "top_logprobs": (0,)}
IN_MESSAGES: Neutral = {**_ONE_PLAIN_ANSWER, "container": (), "mcp_servers": ([],)}
IN_RESPONSES: Neutral = {
    **_ONE_PLAIN_ANSWER,
    "background": (False,),
    "conversation": (),
    "previous_response_id": ("",),
    "prompt": (),
}

_INSTEAD = {
    "chat_template": "start the workers with --chat-template",
    "conversation": "nothing is stored, so send the whole conversation as input",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "guided_choice": "use regex",
    "n_probs": "use logprobs",
    "previous_response_id": "nothing is stored, so send the whole conversation as input",
    "reasoning_effort": "use /v1/chat/completions",
    "structured_outputs": "use response_format, grammar or regex",
    "tools": "use /v1/chat/completions",
    "top_logprobs": "use /v1/chat/completions, or logprobs on /v1/completions",
}


def refuse(values: Json, parameters: Neutral) -> None:
    """Raises InvalidRequestError if a body gives one of the parameters a value that would change the answer."""
    for name, neutral in parameters.items():
        if values.get(name) is not None and not any(_same(values[name], value) for value in neutral):
            usual = "leave it out" + (f", or set it to {json.dumps(neutral[0])}" if neutral else "")
            raise invalid(name, f"is not supported: {_INSTEAD.get(name, usual)}")


def _same(given: object, value: object) -> bool:
    return given == value and isinstance(given, bool) == isinstance(value, bool)
