package shop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import jakarta.persistence.EntityManager;
import jakarta.persistence.EntityManagerFactory;
import jakarta.persistence.PersistenceConfiguration;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.List;
import org.hibernate.search.engine.search.common.BooleanOperator;
import org.hibernate.search.engine.search.query.SearchQuery;
import org.hibernate.search.mapper.orm.Search;
import org.hibernate.search.mapper.orm.mapping.HibernateOrmSearchMappingConfigurer;

/** A Hibernate Search application that knows nothing of esfusion. `applications.py` drives it. */
public class Shop {
    private final EntityManager entities;

    Shop(EntityManager entities) {
        this.entities = entities;
    }

    public static void main(String[] args) throws IOException, InterruptedException {
        var answers = System.out;
        System.setOut(System.err);
        try (var factory = connect(args[0], args[1], args[2])) {
            var commands = new BufferedReader(new InputStreamReader(System.in, UTF_8));
            for (String line; (line = commands.readLine()) != null; ) {
                try (var entities = factory.createEntityManager()) {
                    answers.println(new Gson().toJson(new Shop(entities).answer(line.split("\t"))));
                }
            }
        }
    }

    private static EntityManagerFactory connect(String url, String index, String folder) {
        HibernateOrmSearchMappingConfigurer indexed =
                context -> context.programmaticMapping().type(Product.class).indexed().index(index);
        return new PersistenceConfiguration("shop")
                .managedClass(Product.class)
                .property(PersistenceConfiguration.JDBC_URL, "jdbc:h2:file:" + folder + "/shop;WRITE_DELAY=0")
                .property("hibernate.hbm2ddl.auto", "update")
                .property("hibernate.search.backend.uris", url)
                .property("hibernate.search.mapping.configurer", indexed)
                .createEntityManagerFactory();
    }

    private Object answer(String[] words) throws InterruptedException {
        return switch (words[0]) {
            case "add" -> add(new Product(words[1], words[2], words[3], words[4]));
            case "rebuild" -> rebuild();
            case "search" -> names(search(words[1]));
            case "brown" -> names(searchInColour(words[1], "brown"));
            case "named" -> names(byName(words[1]));
            case "count" -> byName(words[1]).fetchTotalHitCount();
            default -> throw new IllegalArgumentException(words[0]);
        };
    }

    private Void add(Product product) {
        entities.getTransaction().begin();
        entities.persist(product);
        entities.getTransaction().commit();
        return null;
    }

    private Void rebuild() throws InterruptedException {
        Search.session(entities).massIndexer().dropAndCreateSchemaOnStart(true).startAndWait();
        return null;
    }

    private SearchQuery<Product> search(String text) {
        return Search.session(entities)
                .search(Product.class)
                .where(f -> f.match().fields("name", "about").matching(text))
                .toQuery();
    }

    private SearchQuery<Product> searchInColour(String text, String colour) {
        return Search.session(entities)
                .search(Product.class)
                .where(f -> f.bool()
                        .must(f.match().fields("name", "about").matching(text))
                        .filter(f.match().field("colour").matching(colour)))
                .toQuery();
    }

    private SearchQuery<Product> byName(String name) {
        return Search.session(entities)
                .search(Product.class)
                .where(f -> f.simpleQueryString().field("name").matching(name).defaultOperator(BooleanOperator.AND))
                .toQuery();
    }

    private static List<String> names(SearchQuery<Product> query) {
        return query.fetchHits(20).stream().map(Product::getName).toList();
    }
}
