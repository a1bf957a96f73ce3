"""An agent's tool loop: a model writes cells, firecell runs them, and the outcome goes back as text.

    MODEL_URL=http://localhost:11434/v1 MODEL_NAME=qwen3 python examples/agent_loop.py sales.csv "Which region leads?"

It works with any server that has the chat completions API with tool calls. Set MODEL_KEY if that needs a key.
"""

import json
import os
import sys
from pathlib import Path

import httpx

from firecell import Sandbox

MAX_TURNS = 12
TOOL = {
    "type": "function",
    "function": {
        "name": "python",
        "description": "Run a Jupyter cell. Variables last between calls. End with a table or a plot to see it.",
        "parameters": {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
    },
}


def ask_model(messages: list[dict]) -> dict:
    key = os.environ.get("MODEL_KEY")
    response = httpx.post(
        f"{os.environ['MODEL_URL']}/chat/completions",
        headers={"Authorization": f"Bearer {key}"} if key else {},
        json={"model": os.environ["MODEL_NAME"], "messages": messages, "tools": [TOOL]},
        timeout=300,
    )
    return response.raise_for_status().json()["choices"][0]["message"]


def use_tool(box: Sandbox, call: dict) -> str:
    """A mistake goes back to the model as text, so that it can try again."""
    try:
        return box.run(json.loads(call["function"]["arguments"])["code"], timeout=60).to_text(max_chars=4000)
    except (KeyError, TypeError, ValueError) as error:
        return f'The arguments must be {{"code": "..."}}: {error}'


def answer(file: Path, question: str) -> str:
    messages = [{"role": "user", "content": f"The file {file.name} is in the working folder. {question}"}]
    with Sandbox() as box:
        box.files.upload(file)
        for _ in range(MAX_TURNS):
            messages.append(reply := ask_model(messages))
            if not reply.get("tool_calls"):
                return reply["content"]
            for call in reply["tool_calls"]:
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": use_tool(box, call)})
    sys.exit(f"the model gave no answer in {MAX_TURNS} turns")


if __name__ == "__main__":
    if len(sys.argv) != 3 or not {"MODEL_URL", "MODEL_NAME"} <= os.environ.keys():
        sys.exit(__doc__)
    print(answer(Path(sys.argv[1]), sys.argv[2]))
