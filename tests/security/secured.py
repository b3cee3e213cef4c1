"""An Elasticsearch with security and TLS on, its users, and proxies whose log a test can read."""

import base64
import hashlib
import json
import os
import ssl
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme
import urllib3
import yaml

from benchmarks.proxy import running_proxy
from esfusion.config.experiment import TYPES
from esfusion.local.engine import run_engine
from tests.engines import LiveEngine, folder_in_memory
from tests.indices import RED, random_docs, vector_field
from tests.proxies import until

PASSWORD = "pw-of-{}-7c1e"
ONE, THREE, OTHER, RED_ONLY = "test-one", "test-three", "test-other", "test-red"
ROLES = {
    "reader": {"indices": [{"names": [ONE, THREE, "test-trial-*"], "privileges": ["read"]}]},
    "one": {"indices": [{"names": [ONE], "privileges": ["read"]}]},
    "three": {"indices": [{"names": [THREE], "privileges": ["read"]}]},
    "outsider": {"indices": [{"names": [OTHER], "privileges": ["all"]}]},
    "red": {"indices": [{"names": [RED_ONLY], "privileges": ["read"]}]},
    "monitor": {"cluster": ["monitor"]},
    "keeper": {"indices": [{"names": ["*"], "privileges": ["all"], "allow_restricted_indices": True}]},
}
# The local build lacks an analyzer that the engine's own index of users and API keys has, so it is given a plainer one.
ACCOUNTS = {
    "aliases": {".security": {}},
    "settings": {"index.format": 6, "number_of_replicas": 0},
    "mappings": {
        "dynamic": False,
        "_meta": {"security-version": "8.14.0", "managed_index_mappings_version": 99},
        "properties": {"doc_type": {"type": "keyword"}, "api_key_invalidated": {"type": "boolean"}},
    },
}


def basic(user, password=None):
    login = f"{user}:{password or PASSWORD.format(user)}"
    return {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


STRANGERS = {
    "no credentials": {},
    "wrong password": basic("reader", "a-wrong-guess"),
    "other rights": basic("outsider"),
}


class Authority:
    """A CA whose files are in a folder."""

    def __init__(self, folder):
        self.folder, self._ca = Path(tempfile.mkdtemp(dir=folder)), trustme.CA()
        self.ca = str(self.folder / "ca.pem")
        self._ca.cert_pem.write_to_path(self.ca)

    def issue(self, name="127.0.0.1", **options):
        """The `cert` and `key` of a config."""
        leaf, folder = self._ca.issue_cert(name, **options), Path(tempfile.mkdtemp(dir=self.folder))
        leaf.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        leaf.private_key_pem.write_to_path(folder / "key.pem")
        return {"cert": str(folder / "cert.pem"), "key": str(folder / "key.pem")}

    def context(self, cert=None, key=None):
        context = ssl.create_default_context(cafile=self.ca)
        if cert:
            context.load_cert_chain(cert, key)
        return context


@dataclass
class Answer:
    status: int
    body: object
    headers: dict

    @property
    def kind(self):
        return self.body["error"]["type"]

    @property
    def reason(self):
        return self.body["error"]["reason"]

    @property
    def text(self):
        """All that the caller was told."""
        return json.dumps([self.body, self.headers])


def call(url, method, path, body=None, headers=None, tls=None):
    """One HTTP call on a new connection, whatever its status. A list is sent as lines."""
    lines = isinstance(body, list)
    data = body and "".join(json.dumps(line) + "\n" for line in (body if lines else [body]))
    headers = {"content-type": f"application/{'x-nd' * lines}json", **(headers or {})}
    with urllib3.PoolManager(ssl_context=tls, retries=False, timeout=60) as pool:
        response = pool.request(method, url + path, body=data, headers=headers)
    is_json = "json" in response.headers.get("content-type", "")
    told = {name.lower(): value for name, value in response.headers.itermerged()}
    return Answer(response.status, response.json() if is_json else response.data.decode(), told)


class Secured:
    def __init__(self, url, authority):
        self.url, self.authority, self.tls = url, authority, authority.context()

    def call(self, method, path, body=None, headers=None):
        return call(self.url, method, path, body, headers, self.tls)

    def admin(self, method, path, body=None):
        answer = self.call(method, path, body, basic("admin"))
        assert answer.status < 300, answer.body
        return answer.body

    def add_user(self, name, *roles):
        self.admin("PUT", f"/_security/user/{name}", {"password": PASSWORD.format(name), "roles": roles})
        return basic(name)

    def add_api_key(self, role):
        return self.admin("POST", "/_security/api_key", {"name": role, "role_descriptors": {role: ROLES[role]}})

    def url_for(self, user):
        return self.url.replace("://", f"://{user}:{PASSWORD.format(user)}@")

    def fill(self):
        fields = {"text": {"type": "text"}, "colour": {"type": "keyword"}, "product": {"type": "keyword"}}
        fields["vec"] = vector_field(LiveEngine("elasticsearch", self.url, False), 2)
        lines = [line for doc in random_docs(80) for line in ({"index": {"_id": doc.pop("_id")}}, doc)]
        for name, shards in {ONE: 1, THREE: 3, OTHER: 1}.items():
            settings = {"number_of_shards": shards, "number_of_replicas": 0}
            self.admin("PUT", f"/{name}", {"settings": settings, "mappings": {"properties": fields}})
            assert not self.admin("POST", f"/{name}/_bulk?refresh=true", lines)["errors"]
        self.admin("PUT", f"/{THREE}/_alias/{RED_ONLY}", {"filter": RED})
        for kind in TYPES:
            self.admin("PUT", f"/{ONE}/_alias/test-trial-{kind}")
        assert self.call("PUT", "/accounts", ACCOUNTS, basic("keeper")).status == 200
        self.api_key = self.add_api_key("reader")["encoded"]


def _hashed(password):
    salt = os.urandom(32)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, 1000, 32)
    return f"{{PBKDF2}}1000${base64.b64encode(salt).decode()}${base64.b64encode(digest).decode()}"


@contextmanager
def secured_engine(folder):
    """Each role has a user of its name, and `admin` is a superuser. A client may show a certificate, and need not."""
    authority = Authority(folder)
    files = {
        f"{name}.pem": Path(path).read_bytes() for name, path in (authority.issue() | {"ca": authority.ca}).items()
    }
    users = {"admin": "superuser"} | {name: name for name in ROLES}
    files["roles.yml"] = yaml.safe_dump(ROLES).encode()
    files["users"] = "".join(f"{name}:{_hashed(PASSWORD.format(name))}\n" for name in users).encode()
    files["users_roles"] = "".join(f"{role}:{name}\n" for name, role in users.items()).encode()
    tls = {"enabled": True, "certificate": "cert.pem", "key": "key.pem", "certificate_authorities": "ca.pem"}
    settings = {f"xpack.security.http.ssl.{key}": value for key, value in tls.items()}
    settings |= {"xpack.security.enabled": True, "xpack.security.http.ssl.client_authentication": "optional"}
    with folder_in_memory() as data, run_engine("elasticsearch", data=data, settings=settings, files=files) as url:
        secured = Secured(url, authority)
        until(lambda: secured.call("GET", "/_license", headers=basic("admin")).status == 200)
        secured.fill()
        yield secured


def write_config(folder, config):
    path = Path(tempfile.mkdtemp(dir=folder)) / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


class Served:
    """A running proxy."""

    def __init__(self, process):
        self.process, self.url, self.path = process, process.url, process.config_file

    def call(self, method, path, body=None, headers=None, tls=None):
        return call(self.url, method, path, body, headers, tls)

    def log(self):
        return self.process.log_file.read_text()


@contextmanager
def serving(folder, config, env=None):
    assert config["upstream"]
    with running_proxy(folder=Path(tempfile.mkdtemp(dir=folder)), config=config, env=env) as process:
        yield Served(process)


def by_length(query, texts):
    return [len(text) for text in texts]


def ones(texts):
    return [[1, 1] for _ in texts]
