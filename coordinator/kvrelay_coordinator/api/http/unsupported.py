"""Parameters of OpenAI, llama-server and vLLM that would change the answer, and that kvrelay does not have."""

import json
from collections.abc import Mapping

from kvrelay_coordinator.api.http.fields import Json, invalid

# For each name, the values that change nothing. Null never does.
Neutral = Mapping[str, tuple[object, ...]]

_OPENAI: Neutral = {
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_LLAMA_SERVER: Neutral = {
    "grammar_lazy": (False,),
    "lora": ([],),
    "reasoning_format": ("auto", "deepseek"),
    "tfs_z": (1,),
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
    "prompt_embeds": (),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structured_outputs": ({},),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
_EVERYWHERE = {**_OPENAI, **_LLAMA_SERVER, **_VLLM}
_ONLY_FOR_COMPLETIONS: Neutral = {"echo": (False,), "suffix": ("",)}
_NO_PROMPT_LOGPROBS: Neutral = {"prompt_logprobs": ()}

IN_CHATS: Neutral = {**_EVERYWHERE, **_ONLY_FOR_COMPLETIONS, "add_special_tokens": (False,)}
IN_COMPLETIONS: Neutral = {
    **_EVERYWHERE,
    "add_special_tokens": (True,),
    "continue_final_message": (False,),
    "reasoning_effort": (),
    "tools": ([],),
    "top_logprobs": (0,),
}
IN_NATIVE_COMPLETIONS: Neutral = {**IN_COMPLETIONS, **_ONLY_FOR_COMPLETIONS, **_NO_PROMPT_LOGPROBS}
_ONE_PLAIN_ANSWER: Neutral = {
    **IN_CHATS,
    **_NO_PROMPT_LOGPROBS,
    "n": (1,),
    "n_cmpl": (1,),
    "logprobs": (False,),
    "n_probs": (0,),
    "top_logprobs": (0,),
}
IN_MESSAGES: Neutral = {**_ONE_PLAIN_ANSWER, "container": (), "mcp_servers": ([],), "thread": ()}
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
    "echo": "use /v1/completions",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "guided_choice": "use regex",
    "previous_response_id": "nothing is stored, so send the whole conversation as input",
    "prompt_logprobs": "use /v1/completions or /v1/chat/completions",
    "reasoning_effort": "use /v1/chat/completions",
    "structured_outputs": "use response_format, grammar or regex",
    "suffix": "use /v1/completions or /infill",
    "thread": "nothing is stored, so send the whole conversation as messages",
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
