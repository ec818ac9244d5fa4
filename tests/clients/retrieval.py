"""An ordinary LangChain program, which knows only the server's URL: it indexes, retrieves, reranks and answers."""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

NOTES = [
    "The backup of the build server runs every night at two.",
    "The office cat is called Biscuit.",
    "The office plants are watered on Mondays.",
    "Invoices are paid within thirty days.",
    "Cats sleep for most of the day.",
    "The meeting room has space for eight people.",
]
QUESTION = "What is the office cat called?"

url, report = sys.argv[1:]
# LangChain would otherwise cut texts into the token ids of OpenAI's own models.
embeddings = OpenAIEmbeddings(model="embedder", base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False)
found = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(search_kwargs={"k": 3}).invoke(QUESTION)
[best] = CohereRerank(model="reranker", base_url=url, cohere_api_key="none", top_n=1).compress_documents(
    found, QUESTION
)
chat = ChatOpenAI(model="chat", base_url=f"{url}/v1", api_key="none", temperature=0, max_tokens=24)
chain = ChatPromptTemplate([("user", "{context}\n\n{question}")]) | chat | StrOutputParser()
answer = "".join(chain.stream({"context": best.page_content, "question": QUESTION}))
with open(report, "w") as file:
    json.dump({"found": [each.page_content for each in found], "best": best.page_content, "answer": answer}, file)
