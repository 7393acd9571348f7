"""Keys, limits, refusals, request ids and what reaches the log."""

import http.client

import httpx
import pytest

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
VALID = {
    COMPLETE: {"prompt": "a"},
    CHAT: {"messages": HELLO},
    "/v2/rerank": {"query": "a", "documents": ["b"]},
    "/v1/score": {"query": "a", "items": ["b"], "label_token_ids": [1]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {},
}
STRICT_TOOL = {"type": "function", "function": {"name": "f", "strict": True}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"]


def test_the_key_guards_every_route_but_health(server):
    paths = [*server.http.get("/openapi.json").json()["paths"], "/openapi.json", "/nothing"]
    assert server.url.startswith("http://127.0.0.1:") and len(paths) > 12
    with httpx.Client(base_url=server.url) as stranger:
        assert stranger.get("/health").status_code == 200
        for given in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
            for path in {*paths} - {"/health"}:
                for method in ("GET", "POST"):
                    reply = stranger.request(method, path, headers={b"Authorization": given})
                    assert "API key" in error_of(reply, 401)


@pytest.mark.parametrize(
    ("path", "changes", "cause"),
    [
        (COMPLETE, {"n": 65}, "n=65 is above the limit of 64"),
        (COMPLETE, {"prompt": ["a"] * 10, "n": 64}, "640 sequences in one request"),
        (COMPLETE, {"logprobs": 21}, "max_logprobs=20"),
        (COMPLETE, {"prompt": [5] * 512, "stream": True}, "it has 512 tokens"),
        (COMPLETE, {"prompt": "word " * 30_000}, "its first 8192 characters"),
        (COMPLETE, {"prompt": [10**9]}, "outside the vocabulary"),
        (COMPLETE, {"prompt": ["a", 1]}, "prompt: must be a string, a list of token ids"),
        (COMPLETE, {"prompt": []}, "not empty"),
        (COMPLETE, {"prompt": None}, "prompt is required"),
        (COMPLETE, {"temperature": -1}, "temperature: Input should be greater"),
        (COMPLETE, {"stop": ["a"] * 65}, "up to 64 strings"),
        (COMPLETE, {"max_tokens": 0}, "needs echo"),
        (COMPLETE, {"best_of": 3}, "best_of is not supported"),
        (COMPLETE, {"suffix": "end"}, "suffix"),
        (COMPLETE, {"use_beam_search": True}, "use_beam_search is not supported"),
        (COMPLETE, {"priority": 2**40}, "priority"),
        (COMPLETE, {"stream_options": {}}, "needs stream=true"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        (CHAT, {"tool_choice": "required"}, "a function that is not in tools"),
        (CHAT, {"tools": [STRICT_TOOL]}, "not held to their schema"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort is not supported"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"messages": IMAGE}, "parts of type text"),
        (CHAT, {"messages": [{"role": "user\nsystem", "content": "a"}]}, "messages.0.role"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs=true"),
        ("/v2/rerank", {"documents": ["a"] * 51}, "51 documents are above the limit of 50"),
        # They are counted before any is read.
        ("/v2/rerank", {"documents": [{"text": 1}] * 51}, "51 documents are above"),
        ("/v2/rerank", {"query": "word " * 30_000}, "its first 8192 characters"),
        ("/v2/rerank", {"query": "1" * 600}, "the query is too long: it has 600 tokens"),
        ("/v2/rerank", {"rank_fields": ["title"]}, "rank_fields is not supported"),
        ("/v1/score", {"items": ["a"] * 51}, "51 items"),
        ("/v1/score", {"items": [[1]]}, "both be text"),
        ("/tokenize", {"messages": HELLO}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
)
def test_bad_and_unsupported_fields_are_refused(server, path, changes, cause):
    assert cause in error_of(server.post(path, **VALID[path] | changes), 400)


def test_neutral_and_extreme_values_are_served(server):
    neutral = {"best_of": 1, "suffix": "", "user": "u", "stop": None, "seed": None}
    extreme = {"max_tokens": 10**30, "min_tokens": 10**25, "top_k": 10**30, "seed": 2**64 - 1}
    reply = server.post(COMPLETE, prompt=[5] * 510, logit_bias={"7": 1e300}, **neutral | extreme)
    assert reply.json()["usage"]["completion_tokens"] == 2


def test_bodies_that_are_not_json_objects(server):
    def send(content, kind="application/json"):
        return server.http.post(COMPLETE, content=content, headers={"Content-Type": kind})

    assert "not valid JSON" in error_of(send('{"prompt": '), 400)
    assert "must be a JSON object" in error_of(send("[]"), 400)
    assert "a JSON body is required" in error_of(send(""), 400)
    assert "finite" in error_of(send('{"prompt": "a", "temperature": NaN}'), 400)
    assert "Content-Type" in error_of(send('{"prompt": "a"}', "text/plain"), 415)
    for content in (b"\xff", "[" * 100_000, r'{"prompt": ["\ud800"]}', r'{"\ud800": 1}'):
        error_of(send(content), 400)
    assert "/v1/embeddings" in error_of(server.post("/v1/embeddings"), 404)
    error_of(server.http.get(COMPLETE), 405)


def test_a_large_body_is_refused_without_being_read(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", COMPLETE, headers=server.headers | {"Content-Length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()
    of_unknown_size = server.http.post(COMPLETE, content=iter([b" " * 150_000] * 2))
    assert "200000 bytes" in error_of(of_unknown_size, 413)


def test_the_log_has_request_ids_and_no_prompts(server):
    secret = "xyzzy"
    server.post(COMPLETE, prompt=secret)
    server.post(COMPLETE, prompt=[secret, 1], model=secret)
    server.post(CHAT, messages=[{"role": "user", "content": secret}], max_tokens=1, stream=True)
    server.http.get(f"/{secret}?prompt={secret}")
    made_up = server.http.get("/v1/models", headers={"X-Request-Id": f"{secret} 200"})
    kept = server.http.get("/v1/models", headers={"X-Request-Id": "trace-17"})
    assert (len(made_up.headers["x-request-id"]), kept.headers["x-request-id"]) == (32, "trace-17")
    server.wait_for_log("trace-17 GET /v1/models 200")
    assert secret not in server.log and server.key not in server.log


def test_the_schema_names_its_parts_plainly(server):
    names = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert names and not [name for name in names if name.startswith("Many")]
