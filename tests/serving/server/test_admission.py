import asyncio
import contextlib

import numpy as np
import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from jmemlayer.serving.server import Options, protocol
from jmemlayer.serving.server.admission import Admission


def request(shape):
    message = protocol.write_request({"item": np.zeros(shape, np.int8)})

    async def receive():
        return {"type": "http.request", "body": message.body}

    headers = [(name.encode(), value.encode()) for name, value in message.headers.items()]
    return Request({"type": "http", "headers": headers}, receive)


@pytest.mark.parametrize("large", [(4097,), (2, 2**20)], ids=["rows", "bytes"])
def test_large_requests_leave_room_for_small_ones(large):
    async def fill():
        async with contextlib.AsyncExitStack() as stack:

            async def is_large(shape):
                return (await stack.enter_async_context(admission.admit(request(shape)))).is_large

            assert [await is_large(large), await is_large(large)] == [True, True]
            with pytest.raises(HTTPException, match="too many large requests"):
                await is_large(large)
            assert [await is_large((4096,)), await is_large((1,))] == [False, False]
            with pytest.raises(HTTPException, match="too many requests"):
                await is_large((1,))

    admission = Admission(Options(max_queue=4))
    asyncio.run(fill())
    assert admission.queued == 0
