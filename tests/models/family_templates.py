"""Small templates that write what some families' own do, and that have the same quirks."""

from tests.models.families import wide

_GEMMA = r"""
{%- macro value(v) -%}
  {%- if v is string -%}<|"|>{{ v }}<|"|>
  {%- elif v is mapping -%}{{ '{' }}{% for k, own in v | dictsort %}{{ k }}:{{ value(own) }}{{ ',' * (not loop.last) }}
    {%- endfor %}}
  {%- elif v is sequence -%}[{% for own in v %}{{ value(own) }}{{ ',' * (not loop.last) }}{% endfor %}]
  {%- else -%}{{ v | tojson }}{%- endif -%}
{%- endmacro -%}
{%- for t in tools -%}
  {{ t.function.name }}({{ t.function.parameters.properties | dictsort | rejectattr(0, 'eq', 'description') | list }})
{%- endfor -%}
{%- for m in messages if m.role != 'tool' -%}
  {{ '<|turn>' + m.role.replace('assistant', 'model') + '\n' }}
  {%- if m.reasoning_content %}{{ '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}{% endif -%}
  {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>
  {%- endfor -%}
  {%- for r in messages if m.tool_calls and r.role == 'tool' -%}
    <|tool_response>{{ (m.tool_calls | selectattr('id', 'eq', r.tool_call_id) | first).function.name }}={{ r.content }}
  {%- endfor -%}
  {{ m.content }}{{ '<turn|>\n' if m.content }}
{%- endfor -%}
{%- if messages[-1].role != 'tool' -%}
  {{ '<|turn>model\n' }}{{ '<|channel>thought\n<channel|>' if not enable_thinking }}
{%- endif -%}"""

_GLM = """[gMASK]{{ tools | tojson if tools }}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    <|assistant|>{{ '<think>' + m.reasoning_content if m.reasoning_content }}</think>{{ m.content }}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function.name }}
      {%- for k, v in c.function.arguments.items() -%}
        <arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>
      {%- endfor %}</tool_call>
    {%- endfor -%}
  {%- else %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>{{ m.content }}{% endif -%}
{%- endfor %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}"""

_KIMI = """{{ tools | tojson if tools }}
{%- for m in messages -%}
  {{ m.role }}<|im_middle|>{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}
  {{- m.tool_call_id + '=' if m.tool_call_id }}{{ m.content }}
  {%- for c in m.tool_calls -%}
    {{ '<|tool_calls_section_begin|>' * loop.first }}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>
    {{- c.function.arguments | tojson }}<|tool_call_end|>{{ '<|tool_calls_section_end|>' * loop.last }}
  {%- endfor %}<|im_end|>
{%- endfor %}assistant<|im_middle|>"""


def _deepseek(call, separator, before_answer, ending):
    """It shows no tools, takes arguments only as text, and drops the calls of a message with content."""
    return wide(
        "{% for m in messages %}{% if m.role == 'assistant' %}<|Assistant|>" + before_answer
        + "{% if m.content is none %}<|tool~calls~begin|>{% for c in m.tool_calls %}{% set f = c.function %}"
        + "<|tool~call~begin|>" + call + "<|tool~call~end|>{{ '" + separator + "' * (not loop.last) }}{% endfor %}"
        + "<|tool~calls~end|>{% else %}{{ m.content }}{% endif %}<|end~of~sentence|>"
        + "{% else %}{{ '<|User|>' if m.role not in ('system', 'tool') }}{{ m.content }}{% endif %}{% endfor %}"
        + "<|Assistant|>" + ending
    )  # fmt: skip


TEMPLATES = {
    "gemma": _GEMMA,
    "glm": _GLM,
    "kimi": _KIMI,
    "r1": _deepseek(
        r"function<|tool~sep|>{{ f.name + '\n```json\n' + f.arguments }}{{ '\n```' }}", r"\n", "", "<think>"
    ),
    "v3.1": _deepseek(
        "{{ f.name + '<|tool~sep|>' + f.arguments }}", "", "</think>", "{{ '<think>' if thinking else '</think>' }}"
    ),
}
