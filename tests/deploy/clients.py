"""Clients that run inside a host, each sending one request after another until standard input closes.

usage: clients.py FOLDER TARGET...

FOLDER has ca.crt and api.key. A TARGET is one client's: an https URL, or gRPC addresses with commas. Each request
writes a pickled (client's index, answer or error) to standard output, and over gRPC a None at its first token.
"""

import pickle
import secrets
import sys
import threading
import traceback
from pathlib import Path

import httpx

from kvrelay import Client
from kvrelay._credentials import ssl_context
from kvrelay.types import Choice, Logprob, TokenLogprobs

_lock = threading.Lock()


def report(event):
    with _lock:
        pickle.dump(event, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def over_grpc(target, folder, text, options):
    # A client of its own, which tries its first address again.
    with Client(target, tls_ca=folder / "ca.crt", api_key_file=folder / "api.key") as client:
        stream = client.stream(messages=[{"role": "user", "content": text}], logprobs=4, **options)
        next(stream)
        report(None)
        return stream.result().choices[0]


def over_http(target, folder, text, options):
    body = {"messages": [{"role": "user", "content": text}], "logprobs": True, "top_logprobs": 4, **options}
    headers = {"authorization": f"Bearer {(folder / 'api.key').read_text().strip()}"}
    tls = ssl_context(folder / "ca.crt", None, None)
    response = httpx.post(f"{target}/v1/chat/completions", json=body, headers=headers, verify=tls, timeout=None)
    assert response.status_code == 200, response.text
    entries = response.json()["choices"][0]["logprobs"]["content"]

    def logprob(entry):
        return Logprob(entry["id"], b"", entry["logprob"], False)

    logprobs = [TokenLogprobs(logprob(entry), list(map(logprob, entry["top_logprobs"]))) for entry in entries]
    return Choice(0, [entry["id"] for entry in entries], logprobs=logprobs)


def text_of(index):
    """Over a page long, as the tiny models tokenize it."""
    return f"Client {index} asks." * 20


def length_of(index):
    """They differ, so that the clients fall out of step."""
    return 160 + 24 * index


def run(index, target, folder, stop):
    ask = over_http if target.startswith("https:") else over_grpc
    while not stop.is_set():
        # The salt keeps a prompt out of the caches, so that each request is a whole handoff.
        options = {"max_tokens": length_of(index), "temperature": 0, "ignore_eos": True}
        try:
            result = ask(target, folder, text_of(index), options | {"cache_salt": secrets.token_hex()})
        except Exception:
            result = traceback.format_exc()
        report((index, result))


if __name__ == "__main__":
    stop = threading.Event()
    for index, target in enumerate(sys.argv[2:]):
        threading.Thread(target=run, args=(index, target, Path(sys.argv[1]), stop)).start()
    sys.stdin.read()
    stop.set()
