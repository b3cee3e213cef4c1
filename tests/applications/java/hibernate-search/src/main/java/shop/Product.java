package shop;

import jakarta.persistence.Entity;
import jakarta.persistence.GeneratedValue;
import jakarta.persistence.Id;
import org.hibernate.search.mapper.pojo.mapping.definition.annotation.FullTextField;
import org.hibernate.search.mapper.pojo.mapping.definition.annotation.KeywordField;

/** In place of an {@code @Indexed} here, {@link Shop} names the index when it starts. */
@Entity
public class Product {
    @Id @GeneratedValue private Long id;
    @FullTextField private String name;
    @FullTextField private String about;
    @KeywordField private String colour;
    @KeywordField private String sku;

    protected Product() {}

    Product(String name, String about, String colour, String sku) {
        this.name = name;
        this.about = about;
        this.colour = colour;
        this.sku = sku;
    }

    public String getName() {
        return name;
    }
}
