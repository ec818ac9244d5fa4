import httpx
import pytest

from tests.support.local_server import serve
from tests.support.scripted import serve_scripted
from xpuray.config.settings import Settings
from xpuray.requests import grammar_check

ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")


def ask(url, route, text, headers=None, **fields):
    messages = [{"role": "user", "content": text}]
    body = {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": messages, "max_output_tokens": 1},
    }.get(route, {"messages": messages, "max_tokens": 1})
    return httpx.post(url + route, json=body | fields, headers=headers, timeout=120, trust_env=False)


@pytest.fixture(scope="module")
def two_keys_url(settings, service):
    with serve(Settings(**settings.model_dump() | {"api_key": ("one", "two")}), service) as url:
        yield url


@pytest.mark.parametrize("route", ROUTES)
def test_a_key_finds_only_its_own_prompts_in_the_cache(two_keys_url, route):
    def is_cached(headers, **fields):
        usage = ask(two_keys_url, route, f"{route} {'secret ' * 36}", headers, **fields).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return (details["cached_tokens"] if details else usage["cache_read_input_tokens"]) > 0

    salt = {"cache_salt": route}  # or the template's opening would be found, from another route's test
    assert not is_cached({"x-api-key": "one"}, **salt)
    assert not is_cached({"x-api-key": "two", "Authorization": "Bearer wrong"}, **salt)
    assert is_cached({"Authorization": "Bearer one", "x-api-key": "wrong"}, **salt)


def test_keys_and_salts_each_divide_the_cache(small_model):
    salts = []
    with serve_scripted(small_model, api_key=("one", "two")) as (service, url):
        for key, salt in [("one", None), ("two", None), ("one", "a"), ("two", "a"), ("two", "one"), ("one", None)]:
            ask(url, "/v1/completions", ["a", "b"], {"x-api-key": key}, cache_salt=salt, n=2).raise_for_status()
            (shared,) = {sampling.cache_salt for _, sampling in service.opened}
            salts.append(shared)
    assert len(set(salts)) == 5
    assert salts[0] == salts[-1]


def test_a_bad_grammar_is_compiled_once_for_each_key(two_keys_url, monkeypatch):
    compiled = []
    monkeypatch.setattr(grammar_check._Child, "fault_of", lambda _, grammar: compiled.append(grammar) or "it is bad")
    for count, key in enumerate(("one", "two"), 1):
        reply = ask(two_keys_url, "/v1/completions", "Hi", {"x-api-key": key}, guided_regex="bad")
        assert (reply.status_code, len(compiled)) == (400, count)


@pytest.mark.parametrize(("given", "priority"), [({}, 0), ({"scheduling_policy": "priority"}, -3)])
def test_priority_reaches_the_engine_only_under_its_policy(small_model, given, priority):
    with serve_scripted(small_model, **given) as (service, url):
        for route in ROUTES:
            ask(url, route, "Hi", priority=-3).raise_for_status()
            assert service.opened[0][1].priority == priority
