"""A reply that fits a request's schema, for a simulator with no script."""

from typing import Any

from .._protocols import Json
from ._script import Request, ToolCall


def made_up(request: Request, passes: bool) -> Any:
    if request.api == "decisions":
        return {each["name"]: _decided(each, passes) for each in request.body["questions"]}
    tools = request.body.get("tools")
    if tools:
        last = tools[-1].get("function", tools[-1])  # ReAct's `finish`
        schema = last.get("parameters") or last.get("input_schema") or {}
        return ToolCall(last["name"], _example(schema, schema, passes))
    return _example(request.schema or {"type": "string"}, request.schema, passes)


def _decided(question: Json, passes: bool) -> Any:
    if question["type"] == "predicate":
        return passes
    return question["choices"][0 if passes else -1]["value"]


def _example(schema: Json, root: Json, passes: bool, depth: int = 0) -> Any:
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    branches = schema.get("anyOf") or schema.get("oneOf")
    if branches:
        return _example(branches[0 if depth < 4 else -1], root, passes, depth + 1)
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    if members:
        return members[0 if passes else -1]
    match schema.get("type"):
        case "object":
            properties = schema.get("properties", {}).items()
            return {name: _example(item, root, passes, depth + 1) for name, item in properties}
        case "array":
            items = [schema.get("items", {})] * schema.get("minItems", depth < 4)
            return [_example(i, root, passes, depth + 1) for i in schema.get("prefixItems", items)]
        case "integer" | "number":
            return min(max(int(passes), schema.get("minimum", 0)), schema.get("maximum", 2**53))
        case "boolean":
            return passes
        case "null":
            return None
    return "pass" if passes else "fail"
