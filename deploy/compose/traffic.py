"""traffic.py URL KEY_FILE: calls the demo model in bursts that rise and fall, now and then wrongly."""

import asyncio
import itertools
import math
import random
import sys
import time
from pathlib import Path

import httpx

FEATURES = 30
WAVE_SECONDS = 300
BAD_EVERY = 50


async def call(client: httpx.AsyncClient, is_bad: bool) -> None:
    shape = [random.choice([1, 1, 1, 4, 16]), FEATURES + is_bad]
    data = [random.gauss() for _ in range(math.prod(shape))]
    tensor = {"name": "features", "datatype": "FP32", "shape": shape, "data": data}
    try:
        await client.post("/v2/models/demo/infer", json={"inputs": [tensor]})
    except httpx.TransportError as error:
        print(f"no answer: {error!r}", file=sys.stderr)
        await asyncio.sleep(1)


async def main(url: str, key_file: str) -> None:
    headers = {"Authorization": f"Bearer {Path(key_file).read_text()}"}
    numbers = itertools.count()
    async with httpx.AsyncClient(base_url=url, headers=headers, trust_env=False) as client:
        while True:
            burst = round(9 + 7 * math.sin(time.time() * math.tau / WAVE_SECONDS))
            await asyncio.gather(*(call(client, next(numbers) % BAD_EVERY == 0) for _ in range(burst)))
            await asyncio.sleep(0.1)


asyncio.run(main(*sys.argv[1:]))
