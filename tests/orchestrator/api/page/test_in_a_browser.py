import pytest
from msgspec.structs import replace

from tests.support.browser import open_browser
from tests.support.image_chats import file_of, make_chat_checkpoint
from tests.support.staged_status import (
    KEY,
    MODEL,
    incident,
    linked,
    pipeline,
    replica,
    serve_staged,
    several_models,
    unreachable,
    worker,
)
from tests.support.tiny_vision import random_image

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><u>&amp;</u>'
TAB, ENTER, CONTROL = "\ue004", "\ue007", "\ue009"  # WebDriver's codes


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def page(browser, staged_url, staged):
    browser.open(staged_url)
    browser.wait_for("#state", "locked")
    browser.press(KEY, ENTER)
    browser.wait_for("#state", "ready")
    yield browser
    browser.driver.execute_script("sessionStorage.clear()")
    assert browser.complaints() == []


def test_the_key_outlasts_a_reload_until_it_is_forgotten_and_a_wrong_one_is_refused(page):
    page.driver.refresh()
    page.wait_for("#model", MODEL)
    page.find("#forget").click()
    assert "bench-1" not in page.driver.page_source
    page.driver.refresh()
    page.wait_for("#state", "locked")
    page.press("wrong€", ENTER)
    page.wait_for("#key-error", "refused")
    assert page.text("#model") == "" and "wrong" not in page.driver.current_url


def test_each_replica_shows_its_state_cards_cache_and_load(page, staged):
    starting = replica(2, state="starting", loading={"phase": "weights", "done": 3, "total": 4})
    staged.replicas = [replica(fallbacks=["Graphs are off."]), unreachable(1), starting]
    page.wait_for("#state", "1 of 3 serving")
    assert page.text("#replicas .badge").split() == ["ready", "unreachable", "starting"]
    first = page.text("#replicas article:first-child")
    for part in ("3 running · 2 waiting", "25% of 16,000 tokens", "xpu:1", "Arc Pro B60", "triton, reference", "off."):
        assert part in first
    assert "It does not answer." in page.text("#replicas") and "weights, 75%" in page.text("#replicas")
    assert page.text("#running, #waiting").split() == ["6", "4"]
    assert page.text("#firstTokenS, #betweenTokensS") == "250 ms\n20 ms"


def test_several_models_are_told_apart_and_the_prompt_names_one_that_generates_and_serves(page, staged):
    staged.models = several_models()
    page.wait_for("#state.good", "2 of 3 loaded")
    assert page.text("#replicas h2").split() == ["embedder", "resting", "chat"] and page.count("#replicas .bad") == 0
    embedder = page.text("#replicas article:first-child")
    assert "384 numbers" in embedder and "Cache" not in embedder and "embedder, " in page.text("#incidents")
    assert page.find("#target").text.split() == ["resting", "chat"]
    page.find("#prompt").send_keys("Hello", CONTROL, ENTER)
    page.wait_for("#outcome.error", "chat")  # the staged API knows no model of that name
    page.complaints()


def test_a_lone_embedder_is_offered_no_prompt(page, staged):
    assert page.find("#try").is_displayed()
    staged.replicas = several_models()[0]["replicas"]
    page.wait_for("#replicas", "384 numbers")
    assert not page.find("#try").is_displayed()


def test_each_rank_of_a_pipeline_shows_its_stage_and_layers(page, staged):
    assert "Stage" not in page.text("#replicas")
    staged.replicas = [pipeline()]
    page.wait_for("#replicas", "layer 35")
    assert page.text("#replicas td:nth-child(2)").splitlines() == ["1: layer 35"] * 2 + ["0: layers 0-34"] * 2


def test_the_link_its_estimated_share_and_the_overlap_are_shown(page, staged):
    staged.replicas = [linked(min_tokens=1024), linked(off_reason="it is switched off")]
    page.wait_for("#replicas", "Link: 42 µs · 10.30 GB/s · collectives take an estimated 29% of decode\n")
    for part in ("Overlap: from 1,024 tokens", "off, because it is switched off", "stages: 1,200 µs · 2.00 GB/s"):
        assert part in page.text("#replicas")


def test_on_a_phone_the_state_stays_beside_the_name_and_nothing_scrolls_sideways(page, staged):
    staged.model, staged.replicas = "Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8", [replica(), unreachable(1)]
    page.wait_for("#state", "1 of 2 serving")
    phone = {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        name, state = page.find("h1").rect, page.find("#state").rect
        assert state["y"] < name["y"] + name["height"] <= page.find("#model").rect["y"]
        assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 380
    finally:
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_html_from_the_server_a_prompt_and_a_reply_is_shown_as_text(page, staged):
    ranks = [each | {"stack": HTML, "node": HTML} for each in incident()["ranks"]]
    staged.incidents = [incident(evidence=HTML, verdict=HTML, kernel_log=[HTML], ranks=ranks)]
    staged.replicas = [replica(cause=HTML, fallbacks=[HTML], workers=[worker(0, node=HTML, device_name=HTML)])]
    staged.model, staged.reply = HTML, f"<think>{HTML}</think>{HTML} é😀"
    page.find("#prompt").send_keys(HTML, CONTROL, ENTER)
    page.wait_for("#outcome", "tokens in")
    page.wait_for("#model", HTML)
    page.find("#incidents summary").send_keys(ENTER)
    assert HTML in staged.prompt
    assert [page.text(part) for part in ("#asked", "#reasoning", "#reply")] == [HTML, HTML, f"{HTML} é😀"]
    assert page.text("#replicas").count(HTML) == 4 and page.text("#incidents").count(HTML) == 7
    assert page.count("body u, body script, main img") == 0 and page.driver.title == "ready · xpuray"


@pytest.mark.slow
def test_an_opened_incident_keeps_its_focus_as_it_is_amended_and_others_come(page, staged):
    staged.incidents = [incident()]
    page.wait_for("#incidents", "hang")
    page.find("#incidents summary").send_keys(ENTER)
    staged.incidents = [incident(evidence="The doctor agrees."), incident(kind="exit", time="2026-12-25T09:00:00Z")]
    page.wait_for("#incidents", "The doctor agrees.")
    assert page.text("#incidents .badge").split() == ["exit", "hang"]
    assert page.count("li:last-child details[open] summary:focus") == page.count("details[open]") == 1
    assert "700 / 700" in page.text("#incidents") and "Engine reset" in page.text("#incidents")


def test_the_step_of_an_unreachable_rank_is_unknown(page, staged):
    first, second = incident()["ranks"]
    zeros = {name: 0 for name in second if name.startswith(("step_", "collectives_"))}
    staged.incidents = [incident(ranks=[first, second | zeros | {"state": "unreachable"}])]
    page.wait_for("#incidents", "hang")
    page.find("#incidents summary").send_keys(ENTER)
    assert page.text("#incidents tr:last-child td:nth-child(n+5)").split() == ["unknown", "unknown"]
    assert "unknown" not in page.text("#incidents tbody tr:first-child")


def test_a_refusal_and_an_error_in_a_stream_are_told_and_the_box_works_by_keyboard(page, staged):
    page.find("#prompt").send_keys("Hello", TAB)
    page.press(TAB)
    page.press("99999", ENTER)
    page.wait_for("#outcome.error", "maximum context length is 4096")
    staged.reply, staged.error = "So far", "The group is lost."
    page.fill("#max-tokens", "9" + ENTER)
    page.wait_for("#outcome.error", "The group is lost.")
    assert (page.text("#reply"), page.text("#send")) == ("So far", "Send")


@pytest.mark.slow
def test_stop_ends_a_reply_that_is_waiting(page, staged, monkeypatch):
    monkeypatch.setattr(staged, "_script", lambda _: [])
    page.find("#prompt").send_keys("Hello", CONTROL, ENTER)
    page.wait_for("#send", "Stop")
    page.find("#send").click()
    page.wait_for("#outcome", "Stopped.")
    assert page.text("#send") == "Send"


def test_an_outage_is_told_and_the_page_comes_back_by_itself(page, staged):
    staged.is_down = True
    page.wait_for("#state", "no answer")
    assert "What is shown is from" in page.text("#notice") and "bench-1" in page.text("#replicas")
    staged.is_down = False
    page.wait_for("#state", "ready")
    assert page.text("#notice") == ""


def test_rates_span_three_seconds_and_no_restart_or_silence(page):
    script = """return import("./page/figures.js").then(({ readTotals, withReading }) => arguments[0]
      .reduce((points, text, second) => withReading(points, second, text && readTotals(text), []), [])
      .map((point) => point.outputRate ?? null))"""
    line = 'vllm:generation_tokens_total{{engine="{}",model_name="a }} 7"}} {:e}\n'.format
    texts = [total and line(0, total) + line(1, total) for total in (5, 8, 11, 14, 26, 1, 2, None, 50, 54)]
    assert page.driver.execute_script(script, texts) == [None, 6, 6, 6, 12, None, 2, None, None, 8]


def test_prefill_card_memory_hits_uptime_and_requests_are_shown(page, staged):
    workers = [worker(0, memory={"used_bytes": 43 << 29, "total_bytes": 24 << 30})]
    staged.replicas = [replica(workers=workers, prefills=[{"done": 20_000, "total": 80_000}], prefix_hit_rate=0.93)]
    staged.replicas[0]["speculation"] = {
        "method": "auto",
        "drafter": "mtp",
        "matches_text": True,
        "acceptance_length": 3.2,
    }
    host_cache = {"total_bytes": 12 << 30, "usage": 0.5, "restored_tokens": 131_072, "damaged_entries": 2}
    staged.replicas[0]["host_cache"] = host_cache
    page.wait_for("#replicas", "50% of 12.0 GiB · 131,072 tokens restored · damaged entries 2")
    page.wait_for("#replicas", "25%, 20,000 of 80,000 tokens")
    page.wait_for("#replicas", "auto · drafts from mtp and text matches · acceptance length 3.20")
    for part in ("21.5 of 24.0 GiB", "prefix hits 93%", "· up "):
        assert part in page.text("#replicas")
    assert "No errors." in page.text("#errors")
    good = {"time": "2026-01-02T03:04:05Z", "id": HTML, "route": "/v1/messages", "status": 200, "duration_s": 2.5}
    bad = good | {"time": "2026-01-02T03:04:06Z", "status": 429, "error": HTML}
    records = [{"requests": [bad], "errors": [bad]}, {"requests": [good | {"prompt_tokens": 1234}]}]
    script = """const [records, done] = arguments;
        import("./page/requests.js").then(({ showRequests }) => {
            showRequests(records);
            done(["requests", "errors"].map((id) => document.getElementById(id).textContent));
        })"""
    requests, errors = page.driver.execute_async_script(script, records)
    assert requests.index("429") < requests.index("1,234") and "2.5 s" in requests
    assert errors.count(HTML) == 2 and "1,234" not in errors


def test_picked_and_pasted_images_go_with_a_chat_until_they_are_removed(browser, tmp_path):
    make_chat_checkpoint(tmp_path, "qwen3.5", weights=False)
    random_image(24, 40).save(picked := tmp_path / "<b>cat.png")
    paste = """const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(arguments[1])], "pasted.png", { type: "image/png" }));
        arguments[0].dispatchEvent(new ClipboardEvent("paste", { clipboardData: data }));"""

    def grids(reply):
        service.reply = reply
        browser.find("#prompt").send_keys("Look", CONTROL, ENTER)
        browser.wait_for("#reply", reply)
        browser.wait_for("#send", "Send")
        return [span.grid for span in service.opened[0][1].images]

    with serve_staged(str(tmp_path)) as (service, url):
        service.capacity = replace(service.capacity, max_image_tokens=64)
        browser.open(url)
        browser.wait_for("#state", "ready")
        browser.find("#files").send_keys(str(picked))
        browser.driver.execute_script(paste, browser.find("#prompt"), list(file_of(random_image(32, 16))))
        browser.wait_for("#attached", "<b>cat.png")
        assert grids("Two") == [(3, 5), (4, 2)]
        browser.find("#attached button").click()
        assert grids("One") == [(4, 2)] and browser.complaints() == []
        browser.open("about:blank")
