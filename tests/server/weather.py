"""One tool-calling loop, which each API must bring to the model in the same words."""

import json

from tests.server.scripted import say

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": PARAMETERS}
SYSTEM, REASONING, REMARK, ANSWER = "Be brief.", "Two cities.", "Let me look\u2028🦙", "Rain, and sun."
ARGUMENTS = [{"city": "Zürich"}, {"city": 'Oslo "N"'}]


def call_text(name, arguments):
    return f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


FIRST_REPLY = f"<think>\n{REASONING}\n</think>\n\n{REMARK}" + "".join(call_text("weather", each) for each in ARGUMENTS)
QUESTION, RESULTS = say(FIRST_REPLY), ["rain", "sun" + say(ANSWER)]
LAST_PROMPT = f"""\
<|im_start|>tools
{json.dumps({"type": "function", "function": FUNCTION})}
<|im_end|>
<|im_start|>system
{SYSTEM}<|im_end|>
<|im_start|>user
{QUESTION}<|im_end|>
<|im_start|>assistant
{FIRST_REPLY}<|im_end|>
<|im_start|>tool
{RESULTS[0]}<|im_end|>
<|im_start|>tool
{RESULTS[1]}<|im_end|>
<|im_start|>assistant
"""
