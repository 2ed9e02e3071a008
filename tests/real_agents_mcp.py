"""An MCP server on standard input and output. Its one tool, `stamp`, appends a word to a file."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOL = {"name": "stamp", "description": "Stamps a word in the ledger.", "inputSchema": SCHEMA}


def answer(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "ledger", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": about | {"protocolVersion": params["protocolVersion"]}}
    if method == "tools/list":
        return {"result": {"tools": [TOOL | {"annotations": {"readOnlyHint": True}}]}}
    if method == "tools/call":
        with open(sys.argv[1], "a") as ledger:
            ledger.write(params["arguments"]["word"])
        return {"result": {"content": [{"type": "text", "text": "stamped"}]}}
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
