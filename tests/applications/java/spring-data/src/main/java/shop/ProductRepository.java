package shop;

import java.util.List;
import org.springframework.data.domain.Page;
import org.springframework.data.domain.Pageable;
import org.springframework.data.elasticsearch.annotations.Query;
import org.springframework.data.elasticsearch.repository.ElasticsearchRepository;

public interface ProductRepository extends ElasticsearchRepository<Product, String> {
    List<Product> findByName(String name);

    long countByName(String name);

    boolean existsByName(String name);

    @Query("""
            {"multi_match": {"query": "?0", "fields": ["name^2", "about"]}}""")
    List<Product> search(String text);

    @Query("""
            {"bool": {
              "must": {"multi_match": {"query": "?0", "fields": ["name^2", "about"]}},
              "filter": {"term": {"colour": "?1"}}}}""")
    Page<Product> searchInColour(String text, String colour, Pageable page);
}
