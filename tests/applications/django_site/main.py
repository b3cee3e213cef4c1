"""A Django site that knows nothing of esfusion, with one of three search libraries. `applications.py` drives it."""

import json
import sys
from contextlib import redirect_stdout

import django
from django.conf import settings
from django.core.management import call_command

LIBRARY, URL, INDEX, FOLDER = sys.argv[1:]
WAGTAIL_APPS = ["wagtail", "wagtail.search", "taggit", "pages"]
SETTINGS = {
    "wagtail": {
        "INSTALLED_APPS": ["django.contrib.auth", "django.contrib.contenttypes", *WAGTAIL_APPS],
        "STATIC_URL": "/static/",
        "MIGRATION_MODULES": dict.fromkeys(["auth", "contenttypes", "wagtailcore", "wagtailsearch", "taggit"]),
        "WAGTAILSEARCH_BACKENDS": {
            "default": {"BACKEND": "wagtail.search.backends.opensearch3", "URLS": [URL], "INDEX_PREFIX": f"{INDEX}-"}
        },
    },
    "haystack": {
        "INSTALLED_APPS": ["haystack", "catalogue"],
        "HAYSTACK_SIGNAL_PROCESSOR": "haystack.signals.RealtimeSignalProcessor",
        "HAYSTACK_CONNECTIONS": {
            "default": {
                "ENGINE": "haystack.backends.elasticsearch7_backend.Elasticsearch7SearchEngine",
                "URL": URL,
                "INDEX_NAME": INDEX,
                "SILENTLY_FAIL": False,
            }
        },
    },
    "opensearch-dsl": {
        "INSTALLED_APPS": ["django_opensearch_dsl", "catalogue"],
        "OPENSEARCH_DSL": {"default": {"hosts": URL}},
        "OPENSEARCH_DSL_AUTO_REFRESH": True,
    },
}


class Wagtail:
    def __init__(self):
        from pages.models import ProductPage

        self.pages = ProductPage.objects

    def add(self, name, about, colour, sku):
        from wagtail.models import Locale, Page

        Locale.objects.get_or_create(language_code="en")
        root = Page.get_first_root_node() or Page.add_root(title="Root")
        root.add_child(instance=self.pages.model(title=name, about=f"<p>{about}</p>", colour=colour, sku=sku))

    def rebuild(self):
        call_command("update_index")

    def search(self, text):
        return [page.title for page in self.pages.live().search(text)]

    def brown(self, text):
        return [page.title for page in self.pages.live().filter(colour="brown").search(text)]

    def named(self, name):
        return [page.title for page in self.pages.search(name, fields=["title"], operator="and")]

    def count(self, name):
        return self.pages.search(name, fields=["title"], operator="and").count()


class Catalogue:
    def add(self, name, about, colour, sku):
        from catalogue.models import Product

        Product.objects.create(name=name, about=about, colour=colour, sku=sku)


class Haystack(Catalogue):
    def __init__(self):
        from haystack.query import SearchQuerySet

        self.all = SearchQuerySet

    def rebuild(self):
        call_command("rebuild_index", interactive=False)

    def search(self, text):
        return [hit.name for hit in self.all().auto_query(text)]

    def brown(self, text):
        return [hit.name for hit in self.all().filter(content=text).filter(colour="brown").exclude(sku="none")]

    def named(self, name):
        return [hit.name for hit in self.all().filter(name=name)]

    def count(self, name):
        return self.all().filter(name=name).count()


class OpenSearchDsl(Catalogue):
    def __init__(self):
        from catalogue.documents import ProductDocument

        self.all = ProductDocument.search

    def rebuild(self):
        call_command("opensearch", "index", "rebuild", "--force")
        call_command("opensearch", "document", "index", "--force", "--refresh")

    def _box(self, text):
        return self.all().query("multi_match", query=text, fields=["name^2", "about"])

    def search(self, text):
        return [hit.name for hit in self._box(text)]

    def brown(self, text):
        return [hit.name for hit in self._box(text).filter("match", colour="brown")]

    def _by_name(self, name):
        return self.all().query("match", name={"query": name, "operator": "and"})

    def named(self, name):
        return [hit.name for hit in self._by_name(name)]

    def count(self, name):
        return self._by_name(name).count()


database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{FOLDER}/db.sqlite"}
settings.configure(DATABASES={"default": database}, SECRET_KEY="test", INDEX=INDEX, **SETTINGS[LIBRARY])
django.setup()
call_command("migrate", run_syncdb=True, verbosity=0)
site = {"wagtail": Wagtail, "haystack": Haystack, "opensearch-dsl": OpenSearchDsl}[LIBRARY]()
for line in sys.stdin:
    command, *arguments = line.rstrip("\n").split("\t")
    with redirect_stdout(sys.stderr):
        answer = getattr(site, command)(*arguments)
    print(json.dumps(answer), flush=True)
