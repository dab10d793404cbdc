FROM cowfs
RUN useradd --create-home --uid 1000 --shell /bin/bash dev
CMD ["sleep", "infinity"]
