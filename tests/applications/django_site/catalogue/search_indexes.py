from haystack import indexes

from .models import Product


class ProductIndex(indexes.SearchIndex, indexes.Indexable):
    text = indexes.CharField(document=True)
    name = indexes.CharField(model_attr="name")
    colour = indexes.CharField(model_attr="colour", faceted=True)
    sku = indexes.CharField(model_attr="sku")

    def get_model(self):
        return Product

    def prepare_text(self, product):
        return f"{product.name}\n{product.about}"
