"""An environment that an OpenEnv server runs, behind the interface of `episode.environment`."""

import asyncio
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
from openenv.core.generic_client import GenericEnvClient
from websockets.exceptions import ConnectionClosed

from tpu_grpo.episodes.action_syntax import Action, read_json
from tpu_grpo.episodes.actions import parse_action
from tpu_grpo.episodes.session import EpisodeFailed
from tpu_grpo.protocols import Fields
from tpu_grpo.tasks.thinking import after_thinking

type Step = tuple[Any, Any, bool, Fields]

_RETRY_SECONDS = 0.1
_SCHEMA_SECONDS = 30.0


class OpenEnv:
    """One session of the server at `url`. `show` names the fields of an observation that the model sees."""

    def __init__(self, task: Mapping[str, Any], url: str, show: Sequence[str] | str | None = None) -> None:
        self._url, self._show = url.rstrip("/"), [show] if isinstance(show, str) else show
        # A group's rewards are compared, so its episodes must all start alike.
        self._start = {"seed": zlib.crc32(task["id"].encode()) >> 1, **_reset_arguments(task)}
        self._client: Any = None
        self._closed = False
        self._fields: Fields = {}  # the JSON schema of each field that the model must fill
        self._tools: list[Fields] = []

    async def reset(self) -> tuple[Any, Fields]:
        """Starts a session, and learns what its actions are."""
        schema = await self._action_schema()
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        self._fields = {name: fields[name] for name in schema.get("required") or fields}
        result = await self._first_free_session()
        if not fields or {"tool_name", "arguments"} <= fields.keys():
            self._tools = (await self._client.step({"type": "list_tools"})).observation["tools"]
        return self._shown(result.observation), result.metadata or {}

    def tool_schemas(self) -> list[Fields]:
        """An MCP environment's tools, as chat templates take them."""
        functions = [
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in self._tools
        ]
        return [{"type": "function", "function": function} for function in functions]

    async def step(self, action: str | Action | Mapping[str, Any]) -> Step:
        """Takes a reply, or what a parser made of it. The model is told of an action that the server cannot read."""
        if self._tools and not isinstance(action, Mapping):
            return await self._call_tool(action)
        if isinstance(action, str) and action.strip():
            action = after_thinking(action)
            if not action:
                return "End your thinking, and then give an action.", None, False, {}
        fields = self._action_fields(action)
        if fields is None:
            return f"Reply with a JSON object that has these fields: {', '.join(self._fields)}.", None, False, {}
        try:
            result = await self._client.step(fields)
        except RuntimeError as error:  # OpenEnv's client keeps only the text of an error
            if "VALIDATION_ERROR" not in str(error):
                raise
            return f"That is not a valid action. Its fields are: {json.dumps(self._fields)}", None, False, {}
        return self._shown(result.observation), result.reward, result.done, result.metadata or {}

    async def close(self) -> None:
        """Ends the session, or the wait for one."""
        self._closed = True
        if self._client:
            await self._client.close()

    async def _action_schema(self) -> Fields:
        address = re.sub("^ws", "http", self._url)
        # Loading certificates takes longer than all else here, and plain HTTP has no use for them.
        async with httpx.AsyncClient(verify=address.startswith("https"), timeout=_SCHEMA_SECONDS) as client:
            try:
                return (await client.get(f"{address}/schema")).raise_for_status().json()["action"]
            except (httpx.HTTPError, ValueError, KeyError) as error:
                raise EpisodeFailed(f"no OpenEnv server answers at episode.args.url ({error!r:.200})") from error

    async def _first_free_session(self) -> Any:
        """Resets one. A full server sends an error and hangs up, and the client may notice either first."""
        while not self._closed:
            self._client = GenericEnvClient(self._url, message_timeout_s=None)  # episode.timeout is the limit
            try:
                return await self._client.reset(**self._start)
            except (RuntimeError, ConnectionClosed) as error:
                if isinstance(error, RuntimeError) and "CAPACITY_REACHED" not in str(error):
                    raise
            await self._client.close()
            await asyncio.sleep(_RETRY_SECONDS)
        raise EpisodeFailed("the OpenEnv server had no free session")

    def _action_fields(self, action: str | Action | Mapping[str, Any]) -> Fields | None:
        if isinstance(action, Action):
            return action.arguments
        if isinstance(action, Mapping):
            return dict(action)
        answer = action.strip()
        written = read_json(answer[answer.find("{") : answer.rfind("}") + 1])
        if isinstance(written, dict) and written.keys() >= self._fields.keys():
            return written
        if len(self._fields) == 1:
            return dict.fromkeys(self._fields, answer)  # the server turns "5" into a number where it wants one
        return written if isinstance(written, dict) else None

    async def _call_tool(self, action: str | Action) -> Step:
        """A reply that attempts no call is the final answer."""
        names = {tool["name"].lower(): tool["name"] for tool in self._tools}  # a parsed name is in lower case
        attempted = isinstance(action, Action) or "<tool_call>" in action
        try:
            call = action if isinstance(action, Action) else parse_action(action)
        except ValueError as error:
            return str(error), None, not attempted, {}
        if call.name not in names:
            return f"The tools are: {', '.join(names.values())}.", None, not attempted, {}
        name = names[call.name]
        result = await self._client.step({"type": "call_tool", "tool_name": name, "arguments": call.arguments})
        message = {"role": "tool", "name": name, "content": _tool_text(result.observation)}
        return message, result.reward, result.done, result.metadata or {}

    def _shown(self, observation: Mapping[str, Any]) -> Any:
        """A lone field is shown without its name."""
        names = self._show or [name for name in observation if name != "metadata"]
        missing = [name for name in names if name not in observation]
        if missing:
            raise EpisodeFailed(f"episode.args.show names {missing[0]!r}, but the fields are: {', '.join(observation)}")
        return observation[names[0]] if len(names) == 1 else {name: observation[name] for name in names}


def _reset_arguments(task: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = task.get("reset") or {}
    if not isinstance(arguments, Mapping):
        raise EpisodeFailed(f"its `reset` column is {arguments!r:.60}, not an object of keyword arguments")
    return arguments


def _tool_text(observation: Mapping[str, Any]) -> str:
    if observation.get("error"):
        return observation["error"]["message"]
    result = observation.get("result")
    if isinstance(result, Mapping) and isinstance(result.get("content"), list):
        if any("text" not in part for part in result["content"]):
            raise EpisodeFailed("a tool returned more than text; images and objects are not supported")
        return "\n".join(part["text"] for part in result["content"])
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
