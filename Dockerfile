FROM python:3.14-slim
ENV PYTHONUNBUFFERED=1 MOTIONBOARD_HOME=/data

# The sandbox for uploaded models needs libseccomp.
RUN apt-get update && apt-get install -y --no-install-recommends libseccomp2 \
    && rm -r /var/lib/apt/lists
COPY requirements/server.txt /tmp/server.txt
RUN pip install --no-cache-dir -r /tmp/server.txt

COPY . /tmp/source
RUN pip install --no-cache-dir --no-deps /tmp/source \
    && rm -r /tmp/source /tmp/server.txt \
    && useradd --uid 1000 --create-home motionboard \
    && install -d -o motionboard -m 700 /data

USER motionboard
WORKDIR /data
EXPOSE 8000
CMD ["motionboard", "serve", "--host", "0.0.0.0", "--port", "8000"]
