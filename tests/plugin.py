"""A user's own functions, which tests name in a config file."""

import time

import esfusion

esfusion.register_method("worst_first", lambda values, weights: 1 / sum(filter(None, values)))


def by_length(query, texts):
    return [float(len(text)) if query == "fox" else -1.0 for text in texts]


def stuck(query, texts):
    time.sleep(20)
    return by_length(query, texts)


def upward(texts):
    return [[0.0, 1.0] for _ in texts]
