"""Calls the server at argv[1] with the usual client libraries, and prints their answers."""

import json
import sys

import cohere
import openai
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

url, token, query, *texts = sys.argv[1:]
v1 = {"base_url": f"{url}/v1", "api_key": token}


def refusal(call, **arguments):
    try:
        call(**arguments)
    except (openai.NotFoundError, cohere.NotFoundError) as error:
        return error.body["message"]


def hub(name):
    return InferenceClient(f"{url}/tei/{name}", token=token)


def cohere_ranks(client):
    results = client.rerank(model="reranker", query=query, documents=texts).results
    return [[texts[each.index], each.relevance_score] for each in results]


client, second = openai.OpenAI(**v1), cohere.ClientV2(token, base_url=url)
langchain = OpenAIEmbeddings(model="encoder", check_embedding_ctx_length=False, **v1)
embedder = TextEmbeddingsInference("encoder", base_url=f"{url}/tei/encoder", auth_token=token)
reranker = TextEmbeddingInference(
    len(texts), base_url=f"{url}/tei/reranker", auth_token=f"Bearer {token}"
)
nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
ranked = reranker.postprocess_nodes(nodes, query_str=query)
answers = {
    "models": [model.id for model in client.models.list()],
    "vectors": [
        [row.embedding for row in client.embeddings.create(model="encoder", input=texts).data],
        langchain.embed_documents(texts),
        hub("encoder").feature_extraction(texts).tolist(),
        embedder.get_text_embedding_batch(texts),
    ],
    "ranks": [
        cohere_ranks(cohere.Client(token, base_url=url)),
        cohere_ranks(second),
        [[node.text, node.score] for node in ranked],
    ],
    "labels": {row.label: row.score for row in hub("classifier").text_classification(query)},
    "refusals": [
        refusal(client.embeddings.create, model="absent", input="a"),
        refusal(second.rerank, model="absent", query="a", documents=["b"]),
    ],
}
print(json.dumps(answers))
