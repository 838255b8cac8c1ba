"""Opens and runs models. No other part touches an engine. For workers and sandboxes."""
