"""From run folders to one web page. It only reads them, and never imports JAX."""
