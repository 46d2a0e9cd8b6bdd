"""Calls to a server, each held to what an OpenAPI document says of it."""

import http.client
import json
import re
from contextlib import closing

from jsonschema import Draft202012Validator


def operations_of(document):
    return {
        (method.upper(), template): operation
        for template, item in document["paths"].items()
        for method, operation in item.items()
        if method != "parameters"
    }


def template_of(templates, path):
    """As OpenAPI has it, the one with the fewest parts that vary."""

    def pattern_of(template):
        pattern = re.escape(template).replace(r"\{memory\}", "(system|cuda)sharedmemory")
        # OpenAI's names may have slashes, and so may the names in a load call.
        spans = template.startswith(("/v1/", "/v2/repository"))
        return re.sub(r"\\\{\w+\\\}", "[^/]+", pattern.replace(r"\{model\}", ".+", spans))

    fitting = (each for each in templates if re.fullmatch(pattern_of(each), path))
    return min(fitting, key=lambda template: template.count("{"), default=None)


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


def check(document, schema, value):
    """More strictly than a client would: a key that the schema does not describe is a mistake."""
    schemas = _closed(document["components"]["schemas"])
    Draft202012Validator({**_closed(schema), "components": {"schemas": schemas}}).validate(value)


def _closed(node):
    if isinstance(node, list):
        return list(map(_closed, node))
    if not isinstance(node, dict):
        return node
    # A schema that others extend through allOf is closed by those.
    closed = {key: each if key == "Sampling" else _closed(each) for key, each in node.items()}
    return {"unevaluatedProperties": False, **closed} if "properties" in node else closed


class Caller:
    def __init__(self, document, server, key):
        self.document, self.called = document, set()
        self._server, self._key = server, key

    def call(self, path, body=None, status=200, key=None, headers=None):
        """A POST if there is a body. Gives the reply's JSON, or a stream's events."""
        method = "GET" if body is None else "POST"
        template = template_of(self.document["paths"], path)
        operation = operations_of(self.document)[method, template]
        self.called.add((method, template))
        if body and status == 200:
            self._check_body(operation["requestBody"]["content"]["application/json"], body)

        headers = {**bearing(key or self._key), **(headers or {})}
        with closing(
            http.client.HTTPConnection("127.0.0.1", self._server.port, timeout=240)
        ) as link:
            link.request(method, path, None if body is None else json.dumps(body), headers)
            response = link.getresponse()
            text = response.read().decode()
        assert response.status == status, (path, text)
        return self._read(operation["responses"][str(status)], response.headers, text)

    def _read(self, described, headers, text):
        if "$ref" in described:
            described = self.document["components"]["responses"][described["$ref"].split("/")[-1]]
        if "content" not in described:
            assert text == ""
            return None
        kind = headers.get_content_type()
        content = described["content"][kind]
        if kind == "text/event-stream":
            events = re.findall(r"^data: (.*)$", text, re.MULTILINE)
            return [each if each == "[DONE]" else json.loads(each) for each in events]
        return self._check_body(content, json.loads(text)) if kind == "application/json" else text

    def _check_body(self, content, value):
        check(self.document, content["schema"], value)
        return value
