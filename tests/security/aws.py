"""A relay that checks AWS Signature Version 4 by the published algorithm, and shares no code with botocore."""

import hashlib
import hmac
import posixpath
import re
from contextlib import contextmanager
from urllib.parse import quote, unquote_to_bytes

from tests.tap import tapping

# The example key of AWS's documentation, which opens nothing.
KEY_ID, SECRET = "AKIDEXAMPLE", "wJalrXUtnFEMI/K7MDENG+bPxRfiCYEXAMPLEKEY"
REGION, TOKEN = "eu-west-1", "made-up/session+token=="
_AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)")


def signature(method, target, headers, names, body, region=REGION, service="es"):
    path, _, query = target.partition("?")
    # Outside S3, the path is normalized, and encoded once more than it is on the wire.
    path = posixpath.normpath(re.sub("/+", "/", path)).rstrip("/") + "/" * path.endswith("/")
    pairs = (pair.replace("+", " ").partition("=")[::2] for pair in query.split("&") if pair)
    encoded = sorted([quote(unquote_to_bytes(part), safe="") for part in pair] for pair in pairs)
    canonical = [
        method,
        quote(path),
        "&".join(map("=".join, encoded)),
        "".join(f"{name}:{' '.join(headers.get(name, '').split())}\n" for name in names),
        ";".join(names),
        hashlib.sha256(body).hexdigest(),
    ]
    scope = [headers["x-amz-date"][:8], region, service, "aws4_request"]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET}".encode()
    for part in (*scope, "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], "/".join(scope), digest])):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def _is_signed(seen):
    headers = seen.headers
    if not (stated := _AUTHORIZATION.fullmatch(headers.get("authorization", ""))):
        return False
    names = stated[2].split(";")
    return (
        stated[1] == f"{KEY_ID}/{headers['x-amz-date'][:8]}/{REGION}/es/aws4_request"
        and {"host", *(name for name in headers if name.startswith("x-amz-"))} <= set(names)
        and headers.get("x-amz-security-token", TOKEN) == TOKEN
        and stated[3] == signature(seen.method, headers["x-tap-target"], headers, names, seen.body)
    )


@contextmanager
def signed_only(upstream):
    """A tap. Its `heads` has every header that came, also where a name came twice."""
    with tapping(upstream) as tap:

        class Handler(tap.RequestHandlerClass):
            def parse_request(self):
                if parsed := super().parse_request():
                    tap.heads.append(str(self.headers))
                    self.headers["x-tap-target"] = self.requestline.split()[1]
                return parsed

        tap.RequestHandlerClass, tap.heads = Handler, []
        tap.before = lambda seen: None if _is_signed(seen) else (403, {"message": "the signature does not match"})
        yield tap
