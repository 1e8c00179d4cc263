// Without `validatorUrl: null`, Swagger UI sends the specification's URL to an external validator.
SwaggerUIBundle({
  url: "/api/v1/openapi.json",
  dom_id: "#api-docs",
  validatorUrl: null,
  defaultModelsExpandDepth: 0,
});
