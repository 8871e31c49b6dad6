"""A server scores several requests at once, on one state."""

import asyncio
import threading

import httpx
import numpy as np
import torch
from serving import worlds

import deeptimestream as dts
from deeptimestream.ops.cpu import launch
from deeptimestream.serving.app import create_app
from deeptimestream.serving.cores import Cores


def test_a_lone_request_gets_every_core_and_a_crowd_one_each():
    cores, together = Cores(3), threading.Barrier(3, timeout=30)

    def meet():  # which takes three threads within a kernel at once
        launch.run(lambda share: together.wait(), [slice(0, 1)])
        return torch.get_num_threads()

    async def requests():
        alone = await cores.brief([torch.get_num_threads])
        return alone, await asyncio.gather(*(cores.brief([meet]) for _ in range(6)))

    before = torch.get_num_threads()
    alone, crowd = asyncio.run(requests())
    torch.set_num_threads(before)
    assert alone == [3]
    assert crowd[1:] == [[1]] * 5


def test_concurrent_requests_see_every_acknowledged_event():
    world = worlds.World(impressions=False)

    async def session(app):
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://x"
        ) as client:
            asked = [
                {"user_id": u, "items": world.items, "timestamp": t, "context": world.context}
                for u, t in world.questions
            ]
            for start in range(0, len(world.live), 300):
                posts = [
                    ("/v1/events", {"events": world.live[start : start + 300]}),
                    *(("/v1/score", q) for q in asked),
                ]
                answers = await asyncio.gather(
                    *(client.post(path, json=body) for path, body in posts)
                )
                assert {answer.status_code for answer in answers} == {200}
            answers = await asyncio.gather(*(client.post("/v1/score", json=q) for q in asked))
            return np.concatenate([answer.json()["scores"] for answer in answers])

    before = torch.get_num_threads()
    with dts.LiveScorer(world.model) as scorer:
        found = asyncio.run(session(create_app(scorer, threads=4)))
    torch.set_num_threads(before)
    worlds.assert_same(found, world.predicted(world.model, world.live))
