"""A server in miniature: it uses a client, and forks workers that use it too and then exit in the ordinary way.

The arguments are the client's class, the cluster's URL, the config and the index.
"""

import os
import signal
import sys
import threading

import esfusion

PARENT = os.getpid()
entered = threading.Semaphore(0)


def stuck_in_the_parent(query, texts):
    if os.getpid() == PARENT:
        entered.release()
        threading.Event().wait()
    return [len(text) for text in texts]


def main(kind, url, config, index):
    client = getattr(esfusion, kind)(
        url, fusion_config=config, **{"timeout" if kind == "OpenSearch" else "request_timeout": 60}
    )

    def search(text, **more):
        response = client.search(index=index, body={"query": {"match": {"text": text}}, **more})
        return [hit["_id"] for hit in response["hits"]["hits"]]

    def work(word, best):
        for number in range(5):  # each text is new, so the model runs
            found = search(f"{word} {os.getpid()}{number}", fusion={"profile": "rrf", "floor": "none"})
            assert (found[0], len(found)) == (best, 2), found

    # The children inherit a reranker without a free thread, and shadow searches that take every place.
    for _ in range(4):
        search("fox")
        assert entered.acquire(timeout=30)
    work("fox", "fox")
    children = []
    for word in ("fox", "tea", None):
        if not (pid := os.fork()):
            signal.alarm(60)
            if word:
                work(word, word)
                search(word)
                client.close()
            sys.exit(0)
        children.append(pid)
    work("tea", "tea")
    print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children], flush=True)
    os._exit(0)  # its own shadow searches never end


if __name__ == "__main__":
    main(*sys.argv[1:])
