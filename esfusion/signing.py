"""Signs requests with AWS SigV4."""

import hashlib
from collections.abc import Sequence
from urllib.parse import parse_qsl, quote, urlencode

from yarl import URL

from esfusion.config.access import SigV4
from esfusion.errors import EsfusionError, SettingError, needs_extra

with needs_extra("aws"):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

MOST_BYTES = 100 * 2**20  # AWS takes no larger a request. A signature covers the whole body, so it cannot be streamed


class Signer:
    def __init__(self, settings: SigV4) -> None:
        self._settings = settings
        try:
            self._credentials = Session().get_credentials()
        except (BotoCoreError, ClientError) as error:
            raise SettingError(("sigv4",), f"cannot load AWS credentials: {error}") from error
        if self._credentials is None:
            problem = "found no AWS credentials; give esfusion a role, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            raise SettingError(("sigv4",), problem)

    def signed(
        self, method: str, url: str, headers: Sequence[tuple[str, str]], body: bytes
    ) -> tuple[str, list[tuple[str, str]]]:
        """Returns the URL and the headers to send. It may block, since renewing credentials is a call to AWS."""
        try:
            credentials = self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            reason = f"esfusion cannot renew its AWS credentials: {type(error).__name__}"
            raise EsfusionError(reason, status=502, kind="security_exception") from error
        # AWS checks the query in its own spelling, and botocore signs it as it is given.
        base, _, query = url.partition("?")
        query = urlencode(parse_qsl(query, True, encoding="latin-1"), quote_via=quote, encoding="latin-1")
        # The host is stated, since botocore and aiohttp each have their own way to spell it.
        ours = {"host": str(URL(base).host_port_subcomponent), "x-amz-content-sha256": hashlib.sha256(body).hexdigest()}
        request = AWSRequest(method, f"{base}?{query}" if query else base, ours)
        SigV4Auth(credentials, self._settings.service, self._settings.region).add_auth(request)
        kept = [pair for pair in headers if not pair[0].startswith(("authorization", "x-amz-"))]
        return request.url, [*kept, *request.headers.items()]
