"""A small template for each way of writing answers that has no name, after the models that write so."""

_VALUE = "{{ v if v is string else v | tojson }}"
_EACH_CALL = "{% for call in m.tool_calls %}{% set f = call.function %}"
_EACH_ARGUMENT = "{% for k, v in f.arguments | items %}"
_END = "{% endfor %}"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}<|/muse|>{% endif %}"


def _chat(assistant, macros=""):
    return (
        macros + _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}"
        f"{assistant}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )


def _calling(call, before="", after="", macros=""):
    calls = f"{{% if m.tool_calls %}}{before}{_EACH_CALL}{call}{_END}{after}{{% endif %}}"
    return _chat(_THOUGHT + "{{ m.content }}" + calls, macros)


_NESTING = (
    "{% macro nest(k, v) %}<|x|><{{ k }}>{% if v is mapping %}{% for a, b in v | items %}{{ nest(a, b) }}{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for b in v %}{{ nest('item', b) }}{% endfor %}"
    "{% elif v is not none %}{{ v | tojson }}{% endif %}<|x|></{{ k }}>{% endmacro %}"
)
_HEADER = "<|start|>assistant"

FAMILIES = {
    # Kimi K2
    "sections": _calling(
        "<|use|>functions.{{ f.name }}:{{ loop.index0 }}<|args|>{{ f.arguments | tojson }}<|/use|>",
        "<|uses|>",
        "<|/uses|>",
    ),
    # Solar
    "ids": _calling("<|use|>{{ call.id }}<|name|>{{ f.name }}<|args|>{{ f.arguments | tojson }}<|/use|>"),
    # GLM
    "pairs": _calling(
        "<|use|>{{ f.name }}" + _EACH_ARGUMENT + "<k_>{{ k }}</k_><v_>" + _VALUE + "</v_>" + _END + "<|/use|>"
    ),
    # DeepSeek V4
    "typed": _calling(
        '<invoke name="{{ f.name }}">' + _EACH_ARGUMENT + '<arg name="{{ k }}" string="{{ (v is string) | tojson }}">'
        + _VALUE + "</arg>\n" + _END + "</invoke>\n",
        "\n\n<|uses|>\n",
        "<|/uses|>",
    ),
    # Seed-OSS, which prints Python's literals
    "python": _calling(
        "<|use|><function={{ f.name }}>" + _EACH_ARGUMENT + "<arg={{ k }}>{{ v }}</arg>" + _END + "</function><|/use|>"
    ),
    # LFM2
    "code": _calling(
        "{{ ', ' if not loop.first }}{{ f.name }}(" + _EACH_ARGUMENT + "{{ ', ' if not loop.first }}{{ k }}="
        "{{ \"'\" ~ v ~ \"'\" if v is string else v | tojson }}" + _END + ")",
        "<|uses|>[",
        "]<|/uses|>",
    ),
    # MiniMax-M3
    "nested": _calling(
        '<|x|><invoke name="{{ f.name }}">' + _EACH_ARGUMENT + "{{ nest(k, v) }}" + _END + "<|x|></invoke>",
        "<|uses|>",
        "<|/uses|>",
        _NESTING,
    ),
    # Command R7B
    "wrapped": _chat(
        _THOUGHT + "{% if m.content %}<|say|>{{ m.content }}<|/say|>{% endif %}{% if m.tool_calls %}<|act|>["
        + _EACH_CALL + '{{ "," if not loop.first }}\n  {"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "with": '
        "{{ f.arguments | tojson }}}" + _END + "]<|/act|>{% endif %}"
    ),
    # gpt-oss
    "channels": (
        "<|start|>system<|message|>{{ tools | tojson }}<|end|>{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if m.reasoning_content %}" + _HEADER + "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>"
        "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}" + _HEADER
        + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}" + _HEADER + "<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}"
        "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + _HEADER + "{% endif %}"
    ),
}  # fmt: skip
