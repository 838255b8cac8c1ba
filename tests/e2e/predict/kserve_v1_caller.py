"""Sends the instances on its input through KServe's v1 client. Runs in KServe's environment."""

import asyncio
import json
import sys

from kserve import InferenceRESTClient, RESTConfig


async def main(url, name):
    client = InferenceRESTClient(RESTConfig(protocol="v1", timeout=120))
    assert await client.is_model_ready(url, name)
    reply = await client.infer(url, {"instances": json.load(sys.stdin)}, name)
    await client.close()
    print(json.dumps(reply["predictions"]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
