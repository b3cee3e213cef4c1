"""The proxy's metrics, in Prometheus's text format."""

import json

from esfusion.config import Config
from esfusion.fusion.drift import drift

_GAUGES = {
    "esfusion_score_drift": "How far a leg's recent best scores are from those that the profile was fitted on, 0 to 1.",
    "esfusion_score_drifted": "1 if that is too far to be chance or harmless.",
    "esfusion_score_drift_searches": "The recent searches of this worker that it is measured on.",
}


def drift_metrics(config: Config) -> str:
    samples = {}
    for name, profile in config.profiles.items():
        for leg, fitted in profile.stored.fitted.legs.items() if profile.stored else ():
            assert profile.stored
            found = drift(fitted, list(profile.stored.recent[leg]))
            labels = f"profile={json.dumps(name, ensure_ascii=False)},leg={json.dumps(leg, ensure_ascii=False)}"
            samples[labels] = (round(found.distance, 4), int(found.moved), found.queries)
    lines = []
    for place, (gauge, meaning) in enumerate(_GAUGES.items()):
        lines += [f"# HELP {gauge} {meaning}", f"# TYPE {gauge} gauge"]
        lines += [f"{gauge}{{{labels}}} {values[place]}" for labels, values in samples.items()]
    return "\n".join([*lines, ""])
