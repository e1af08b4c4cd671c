FROM python:3.13-slim-trixie AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/whicharm && /opt/whicharm/bin/pip install --no-cache-dir .

FROM python:3.13-slim-trixie
# Redis is for running alone. tini reaps the workers of a web server that was killed.
# Debian keeps only the latest build of a package, so a pinned version would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends redis-server tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home whicharm \
    && install -d -o whicharm -g whicharm -m 700 /data
COPY --from=build /opt/whicharm /opt/whicharm
ENV PATH=/opt/whicharm/bin:$PATH WHICHARM_DATA_DIR=/data WHICHARM_HOST=0.0.0.0 WHICHARM_PORT=8000
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# Not /readyz: without Redis the service still answers, and must not be replaced.
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m \
    CMD ["python", "-Ic", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['WHICHARM_PORT'])); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "whicharm"]
CMD ["serve"]
