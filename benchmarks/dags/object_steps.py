"""The four steps of an object, and their widths, which every pipeline in ``pipelines.py`` shares."""

import csv
import os
from contextlib import closing, contextmanager

import requests
from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.postgres.hooks.postgres import PostgresHook

GETS, PARSERS, CALLS, INSERTS = 8, os.cpu_count(), 4, 4
BATCH_SIZE, IN_FLIGHT = 20, 200


def s3_client():
    with closing(S3Hook("s3").get_conn()) as client:
        yield client


def api_session():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def warehouse():
    with closing(PostgresHook("dwh").get_conn()) as connection:
        connection.autocommit = True
        yield connection


def opened(generator):
    """For code that has no resources: the same set-up and teardown, in a ``with``."""
    return contextmanager(generator)()


def get(x, client):
    return client.get_object(Bucket="objects", Key=str(x))["Body"].read().decode()


def parse(text):
    lines = list(csv.DictReader(text.splitlines()))
    return {"id": int(lines[0]["id"]), "cents": sum(int(line["cents"]) for line in lines)}


def call(row, session, url):
    """Take a batch of rows. The API counts the words that it is sent for each."""
    response = session.post(f"{url}/embeddings", json={"texts": ["word " * (each["cents"] % 10) for each in row]})
    response.raise_for_status()
    return [{**each, "words": words} for each, [words] in zip(row, response.json()["embeddings"], strict=True)]


def insert(row, db):
    with db.cursor() as cursor:
        cursor.execute("INSERT INTO objects (id, cents, words) VALUES (%(id)s, %(cents)s, %(words)s)", row)
    return row["id"]
