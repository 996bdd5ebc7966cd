SELECT name, {{ ti.map_index }} FROM users WHERE id >= :least ORDER BY id LIMIT {{ params.most }}
