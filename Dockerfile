# docker build -t varve .
# docker run --gpus all --ulimit memlock=-1 -v varve:/data -p 8080:8080 -e VARVE_API_KEY=... varve
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked -p varve

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd varve && install -d -o varve /data
COPY --from=build /src/target/release/varve /usr/local/bin/
# NVIDIA's container toolkit mounts the driver. NVRTC, the models and the settings go into /data.
ENV VARVE_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER varve
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["varve"]
CMD ["--yes", "--host", "0.0.0.0"]
