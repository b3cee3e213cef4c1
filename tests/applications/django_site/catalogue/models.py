from django.db import models


class Product(models.Model):
    name = models.TextField()
    about = models.TextField()
    colour = models.TextField()
    sku = models.TextField()
