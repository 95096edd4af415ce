"""Functions that ask `service.Service` for a row's square, one for each HTTP library."""

import asyncio
import json
import urllib.request


def get(url, x):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/{x}") as response:
        return json.load(response)


async def fetch(url, x):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    try:
        writer.write(f"GET /{x} HTTP/1.0\r\n\r\n".encode())
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if b" 200 " not in head:
        raise ConnectionError(head.decode().splitlines()[0])
    return int(body)


async def by_asyncio(row, url):
    return {"y": await fetch(url, row["x"])}


def by_urllib(row, url):
    return {"y": get(url, row["x"])}


def by_requests(row, url):
    import requests

    response = requests.get(f"{url}/{row['x']}", proxies={"http": ""})
    response.raise_for_status()
    return {"y": response.json()}


class ByHttpx:
    def __init__(self, url):
        import httpx

        self.client = httpx.Client(base_url=url, trust_env=False)

    def __call__(self, row):
        return {"y": self.client.get(f"/{row['x']}").raise_for_status().json()}


class ByAsyncHttpx:
    def __init__(self, url):
        import httpx

        self.client = httpx.AsyncClient(base_url=url, trust_env=False)

    async def __call__(self, row):
        return {"y": (await self.client.get(f"/{row['x']}")).raise_for_status().json()}


async def by_aiohttp(row, url):
    import aiohttp

    async with aiohttp.request("GET", f"{url}/{row['x']}", raise_for_status=True) as response:
        return {"y": await response.json()}


class ByOpenai:
    def __init__(self, url):
        import openai

        plain = openai.DefaultAsyncHttpxClient(trust_env=False)
        self.client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=plain)

    async def __call__(self, row):
        messages = [{"role": "user", "content": str(row["x"])}]
        completion = await self.client.chat.completions.create(model="square", messages=messages)
        return {"y": int(completion.choices[0].message.content)}
