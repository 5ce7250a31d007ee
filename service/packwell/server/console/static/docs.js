// Starts Swagger UI, without the validator that it would call on another host.

const domNode = document.querySelector("main");
SwaggerUIBundle({ domNode, url: domNode.dataset.document, deepLinking: true, validatorUrl: null });
