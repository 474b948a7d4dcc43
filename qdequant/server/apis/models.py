"""/v1/models. Each entry has both OpenAI's fields and Anthropic's."""

from datetime import UTC, datetime
from typing import Any

from qdequant.server.exchange import Served


def list_models(served: Served, started: int) -> dict[str, Any]:
    data = [describe_model(served, started)]
    return {"object": "list", "data": data, "first_id": served.name, "last_id": served.name, "has_more": False}


def describe_model(served: Served, started: int) -> dict[str, Any]:
    return {
        "id": served.name,
        "object": "model",
        "created": started,
        "owned_by": "qdequant",
        "max_model_len": served.context,
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": served.context - 1,
    }
