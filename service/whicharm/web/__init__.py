"""Everything HTTP: the server, the API, the dashboard and the OpenAPI document."""
