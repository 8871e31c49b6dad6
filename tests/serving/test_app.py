import asyncio
import json
import sqlite3
import threading
from uuid import uuid4

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving.worlds import assert_same

import deeptimestream as dts
from deeptimestream.serving import app as routes
from deeptimestream.serving.limits import Limits

EVENT = {"user_id": "u", "item_id": "i", "timestamp": 1_790_000_000, "label": 1}
ASK = {"user_id": "u", "items": ["i"]}
JSON = {"content-type": "application/json"}


def connect(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def call(app, path, body=None, **options):
    async def send():
        method = "GET" if body is None and "content" not in options else "POST"
        return await connect(app).request(method, path, json=body, **options)

    return asyncio.run(send())


@pytest.fixture
def scorer(impressions):
    with dts.LiveScorer(impressions.model) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def shared_app(impressions):
    with dts.LiveScorer(impressions.model) as scorer:
        yield routes.create_app(scorer)


@pytest.mark.parametrize("brief_pairs", [100_000, 0])
def test_routes_answer_as_the_scorer_does(impressions, scorer, brief_pairs, monkeypatch):
    monkeypatch.setattr(routes, "BRIEF_PAIRS", brief_pairs)
    app, (user, time) = routes.create_app(scorer), impressions.questions[1]
    receipt = call(app, "/v1/events", {"events": impressions.live}).json()
    assert (receipt["accepted"], receipt["ignored"]) == (len(impressions.live), [])
    ask = {"user_id": user, "timestamp": time, "context": impressions.context}
    scores = call(app, "/v1/score", ask | {"items": impressions.items}).json()["scores"]
    assert_same(scores, scorer.score(user, impressions.items, time, impressions.context))
    ranking = call(app, "/v1/rank", ask | {"top": 3}).json()
    assert list(zip(*ranking.values(), strict=True)) == scorer.rank(user, time, 3, ask["context"])
    assert call(app, "/v1/score", ask | {"items": []}).json() == {"scores": []}
    health = call(app, "/healthz").json()
    assert health["training_cutoff"] < health["newest_event"]
    assert health["stored_events"] == len(impressions.live)


def test_metrics_count_requests_under_fixed_labels(scorer):
    app = routes.create_app(scorer)
    call(app, "/v1/events", {"events": [EVENT]})
    call(app, "/elsewhere")
    text = call(app, "/metrics").text
    assert 'dts_requests_total{route="/v1/events",status="200"} 1.0' in text
    assert 'dts_requests_total{route="other",status="404"} 1.0' in text
    assert 'dts_events_total{outcome="accepted"} 1.0' in text


def test_openapi_describes_events(shared_app):
    schemas = call(shared_app, "/openapi.json").json()["components"]["schemas"]
    event = schemas["EventsRequest"]["properties"]["events"]["items"]
    assert set(event["required"]) == {"user_id", "item_id", "timestamp"}


def test_the_token_guards_all_but_health_and_docs(scorer):
    app = routes.create_app(scorer, token="secret")
    for header in b"", b"Bearer wrong", b"Basic secret", b"Bearer \xe9":
        for path, body in ("/v1/events", {"events": [EVENT]}), ("/metrics", None):
            assert call(app, path, body, headers={"authorization": header}).status_code == 401
    assert scorer.stored == 0
    assert call(app, "/v1/score", ASK, headers={"authorization": "Bearer secret"}).is_success
    assert call(app, "/healthz").is_success


@pytest.mark.parametrize(
    ("path", "body", "option"),
    [
        ("/v1/score", ASK | {"items": ["i"] * 3}, "--max-candidates"),
        ("/v1/rank", {"user_id": "u", "top": 3}, "--max-candidates"),
        ("/v1/score", ASK | {"history": [EVENT] * 3}, "--max-history"),
        ("/v1/events", {"events": [EVENT] * 3}, "--max-events"),
        ("/v1/score", ASK | {"user_id": "u" * 600}, "--max-body-bytes"),
    ],
)
def test_a_refusal_names_its_limit(scorer, path, body, option):
    limits = Limits(body_bytes=500, candidates=2, history=2, events=2)
    response = call(routes.create_app(scorer, limits=limits), path, body)
    assert response.status_code == 413
    assert option in response.json()["detail"]


def test_a_body_that_never_ends_is_cut_off(scorer):
    async def endless():
        while True:
            yield b" " * 100

    async def stalled():
        yield b"{"
        await asyncio.Event().wait()

    app = routes.create_app(scorer, limits=Limits(body_bytes=500, wait_seconds=0.05))
    assert call(app, "/v1/score", content=endless(), headers=JSON).status_code == 413
    assert call(app, "/v1/score", content=stalled(), headers=JSON).status_code == 408


@pytest.mark.parametrize(
    ("limits", "option"),
    [(Limits(waiting=1), "--max-waiting"), (Limits(wait_seconds=0.05), "--max-wait-seconds")],
)
def test_a_stalled_disk_holds_up_only_events(scorer, limits, option, monkeypatch):
    entered, released, commit = threading.Event(), threading.Event(), scorer.commit

    def stalling(deliveries):
        entered.set()
        released.wait(30)
        return commit(deliveries)

    async def crowd():
        client = connect(routes.create_app(scorer, limits=limits))

        def send():
            event = EVENT | {"event_id": uuid4().hex}
            return asyncio.create_task(client.post("/v1/events", json={"events": [event]}))

        sent = [send()]
        await asyncio.to_thread(entered.wait, 30)
        sent += [send(), send()]
        refused = await next(asyncio.as_completed(sent))
        others = await client.get("/healthz"), await client.post("/v1/score", json=ASK)
        released.set()
        return refused, others, await asyncio.gather(*sent)

    monkeypatch.setattr(scorer, "commit", stalling)
    refused, others, answers = asyncio.run(crowd())
    assert refused.status_code == 503
    assert option in refused.json()["detail"]
    assert all(answer.is_success for answer in others)
    assert scorer.stored == sum(answer.is_success for answer in answers)


def test_events_that_cannot_be_stored_are_not_acknowledged(scorer):
    app, db = routes.create_app(scorer), scorer._journal._db
    events = [EVENT | {"event_id": n} for n in range(400)]
    db.execute("PRAGMA max_page_count = 1")
    with pytest.raises(sqlite3.OperationalError, match="full"):
        scorer.add(events)
    assert call(app, "/v1/events", {"events": events}).status_code == 503
    db.execute("PRAGMA max_page_count = 100000")
    assert call(app, "/v1/events", {"events": events}).json()["accepted"] == 400


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b"9" * 5_000, rb'{"\ud800": 1}'],
    ids=lambda content: repr(content[:8]),
)
@pytest.mark.parametrize("headers", [JSON, {"content-type": "text/plain"}])
def test_broken_json_is_refused(shared_app, content, headers):
    response = call(shared_app, "/v1/score", content=content, headers=headers)
    assert response.is_client_error
    assert isinstance(response.json()["detail"], str)


awkward = st.sampled_from(
    ["\ud800", "a\0", " ", "[", '["\\ud800"]', "1e999", "3000-01-01", "0001-01-01T00:00+23:59"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | awkward,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text() | awkward, inner),
    max_leaves=3,
)
fields = st.sampled_from(
    [*EVENT, "event_id", "category", "tags", "age", "device", "context", "profile", "top", "\ud800"]
)


@given(field=fields, value=values)
@settings(max_examples=100, deadline=None, derandomize=True)
def test_no_value_in_any_field_gives_a_500(shared_app, field, value):
    odd, event = {field: value}, EVENT | {"item_id": f"{field!r} {value!r}", field: value}
    for path, body in (
        ("/v1/events", {"events": [event]}),
        ("/v1/rank", {"user_id": "u"} | odd),
        ("/v1/score", ASK | {"items": [value, {"item_id": "x"} | odd]}),
        ("/v1/score", ASK | {"history": [event | {"item_id": "x"} | odd]}),
        ("/v1/score", ASK | {"context": odd}),
        ("/v1/score", ASK | {"user_id": "new", "profile": odd}),
    ):
        response = call(shared_app, path, content=json.dumps(body), headers=JSON)
        assert response.status_code in (200, 413, 422)
        assert all(0 <= score <= 1 for score in response.json().get("scores", []))
