echo "from a file, item {{ ti.map_index }}"
