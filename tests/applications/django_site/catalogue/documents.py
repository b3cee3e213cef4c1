from django.conf import settings
from django_opensearch_dsl import Document
from django_opensearch_dsl.registries import registry

from .models import Product


@registry.register_document
class ProductDocument(Document):
    class Index:
        name = settings.INDEX

    class Django:
        model = Product
        fields = ("name", "about", "colour", "sku")
