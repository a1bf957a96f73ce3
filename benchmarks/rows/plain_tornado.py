"""The least that Tornado can do to take in a file and give it back. It keeps it in memory, as a sandbox does."""

import asyncio
import os
import sys
import tempfile

from tornado.web import Application, RequestHandler, stream_request_body

CHUNK_BYTES = 2**18


class Ready(RequestHandler):
    def get(self):
        pass


@stream_request_body
class File(RequestHandler):
    def initialize(self, file):
        self.file = file

    def prepare(self):
        self.file.seek(0)

    def data_received(self, chunk):
        self.file.write(chunk)

    def put(self):
        pass

    def delete(self):
        self.file.truncate()

    async def get(self):
        self.set_header("Content-Length", os.fstat(self.file.fileno()).st_size)
        while chunk := self.file.read(CHUNK_BYTES):
            self.write(chunk)
            await self.flush()


async def serve(port):
    with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as file:
        Application([("/ready", Ready), ("/file", File, {"file": file})]).listen(port, "127.0.0.1", max_body_size=2**40)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
