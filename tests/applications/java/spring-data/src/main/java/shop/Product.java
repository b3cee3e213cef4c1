package shop;

import org.springframework.data.annotation.Id;
import org.springframework.data.elasticsearch.annotations.Document;
import org.springframework.data.elasticsearch.annotations.Field;
import org.springframework.data.elasticsearch.annotations.FieldType;

@Document(indexName = "#{@environment.getProperty('shop.index')}")
public record Product(
        @Field(type = FieldType.Text) String name,
        @Field(type = FieldType.Text) String about,
        @Field(type = FieldType.Keyword) String colour,
        @Id @Field(type = FieldType.Keyword) String sku) {}
