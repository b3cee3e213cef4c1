from django.db import models
from wagtail.fields import RichTextField
from wagtail.models import Page
from wagtail.search import index


class ProductPage(Page):
    about = RichTextField()
    colour = models.TextField()
    sku = models.TextField()

    search_fields = (*Page.search_fields, *map(index.SearchField, ("about", "sku")), index.FilterField("colour"))
