# docker build -t ingle .
# docker run -p 8000:8000 -v ingle:/data -e INGLE_API_KEY=secret ingle
# For an NVIDIA card, add --gpus all. See docs/guides/install.md.

FROM debian:12-slim AS build
WORKDIR /ingle
COPY scripts scripts
RUN scripts/setup build package cuda
COPY . .
RUN scripts/build build && cpack --config build/CPackConfig.cmake -B /packages

FROM debian:12-slim
COPY --from=build /packages/*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb libavformat59 \
    && rm -rf /tmp/*.deb /var/lib/apt/lists \
    && useradd --uid 1000 --home-dir /data --create-home ingle
USER 1000
ENV HOME=/data INGLE_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["ingle"]
CMD ["serve", "--host", "0.0.0.0", "--model", "mlx-community/Qwen3-1.7B-4bit"]
