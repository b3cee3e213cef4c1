package shop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.List;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.data.domain.PageRequest;
import org.springframework.data.elasticsearch.core.ElasticsearchOperations;

/** A Spring Data OpenSearch application that knows nothing of esfusion. `applications.py` drives it. */
@SpringBootApplication
public class Shop {
    private static final ObjectMapper JSON = new ObjectMapper();

    private final ProductRepository products;
    private final ElasticsearchOperations operations;
    private final Path file;

    Shop(ProductRepository products, ElasticsearchOperations operations, @Value("${shop.folder}") String folder) {
        this.products = products;
        this.operations = operations;
        this.file = Path.of(folder, "products.jsonl");
    }

    public static void main(String[] args) throws IOException {
        var answers = System.out;
        System.setOut(System.err);
        String[] settings = {"--opensearch.uris=" + args[0], "--shop.index=" + args[1], "--shop.folder=" + args[2]};
        try (var context = SpringApplication.run(Shop.class, settings)) {
            var shop = context.getBean(Shop.class);
            var commands = new BufferedReader(new InputStreamReader(System.in, UTF_8));
            for (String line; (line = commands.readLine()) != null; ) {
                answers.println(JSON.writeValueAsString(shop.answer(line.split("\t"))));
            }
        }
    }

    private Object answer(String[] words) throws IOException {
        return switch (words[0]) {
            case "add" -> add(new Product(words[1], words[2], words[3], words[4]));
            case "rebuild" -> rebuild();
            case "search" -> names(products.search(words[1]));
            case "brown" -> names(products.searchInColour(words[1], "brown", PageRequest.of(0, 20)).getContent());
            case "named" -> names(products.findByName(words[1]));
            case "count" -> count(words[1]);
            default -> throw new IllegalArgumentException(words[0]);
        };
    }

    private Void add(Product product) throws IOException {
        var line = JSON.writeValueAsString(product) + "\n";
        Files.writeString(file, line, StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        products.save(product);
        return null;
    }

    private Void rebuild() throws IOException {
        var index = operations.indexOps(Product.class);
        index.delete();
        index.createWithMapping();
        if (Files.exists(file)) {
            try (var saved = JSON.readerFor(Product.class).<Product>readValues(file.toFile())) {
                products.saveAll(saved.readAll());
            }
        }
        return null;
    }

    private long count(String name) {
        long count = products.countByName(name);
        if (products.existsByName(name) != (count > 0)) {
            throw new IllegalStateException("existsByName disagrees with a count of " + count + " for " + name);
        }
        return count;
    }

    private static List<String> names(List<Product> found) {
        return found.stream().map(Product::name).toList();
    }
}
