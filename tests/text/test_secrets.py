import pytest

from cowfs.capture.policy import Policy
from cowfs.settings import Settings
from cowfs.text.secrets import mask

# Joined here, so that no scanner takes this file for a leak.
TAIL = "4eC39HqLyjWDarjtT1zdp7dc"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("KEY=value make deploy", "KEY=*** make deploy"),
        ("export AWS_SECRET_ACCESS_KEY='a b'; make", "export AWS_SECRET_ACCESS_KEY=***; make"),
        ("PGPASSWORD=p@ss&word psql; DB_PASS=x y", "PGPASSWORD=*** psql; DB_PASS=*** y"),
        ("sh -c 'echo API_KEY=abc > .env'", "sh -c 'echo API_KEY=*** > .env'"),
        ('{"apiKey": "a\\"b", "user": "me"}', '{"apiKey": ***, "user": "me"}'),
        ('curl -d "{\\"password\\":\\"abc\\"}"', 'curl -d "{\\"password\\":***}"'),
        ("Password: hunter\r\nthen deploy", "Password: ***\r\nthen deploy"),
        ('login --password "cut in the mid', "login --password ***"),
        ("deploy --api-key abc --verbose", "deploy --api-key *** --verbose"),
        ("curl -H 'Authorization: Bearer abc' host", "curl -H 'Authorization: Bearer ***' host"),
        ('curl -H "authorization: Basic bWU6eA==" host', 'curl -H "authorization: Basic ***" host'),
        ("curl -H 'X-Api-Key: abc' -H 'Cookie: a=b; c=d'", "curl -H 'X-Api-Key: ***' -H 'Cookie: ***'"),
        ("curl -s -u me:abc host", "curl -s -u me:*** host"),
        ("psql postgres://me:p@ss@db/app redis://:abc@db", "psql postgres://me:***@db/app redis://:***@db"),
        ("mysql -u root -pabc app", "mysql -u root -p*** app"),
        ("sshpass -p abc ssh -p 22 host", "sshpass -p *** ssh -p 22 host"),
        ("my password is hunter2 so log in", "my password is *** so log in"),
        ("set the passphrase to 'open sesame'", "set the passphrase to ***"),
        (f"use sk-ant-{TAIL} here", "use *** here"),
        (f"git clone https://ghp_{TAIL}@host/r", "git clone https://***@host/r"),
        ("id AKIA" + "A1" * 8, "id ***"),
        (f"send eyJ{TAIL}.{TAIL}.x on", "send *** on"),
        (f"try {TAIL}/{TAIL} again", "try *** again"),
        ("-----BEGIN RSA PRIVATE" + " KEY-----\nabc\nd", "-----BEGIN RSA PRIVATE" + " KEY-----***"),
    ],
)
def test_credentials_are_masked_and_the_rest_stays(text, masked):
    assert mask(text) == masked
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Fix the token refresh, and the password is wrong in the bearer token test",
        "KeyError: 'name' in monkey=1 with KEYBOARD=us, max_tokens=100 and bypass=yes",
        "git checkout 15a0936f1c2d4e5b6a7980c1d2e3f4a5b6c7d8e9 && mkdir -p a/b",
        "Edit src/components/UserProfileCard2/UserProfileCardHeader.tsx",
        'TOKEN=$GITHUB_TOKEN KEY="$(cat k)" deploy --key-file id.pem --password-stdin x',
        "if token == other: open http://localhost:8080/a@b",
        "rm -r /tmp/550e8400-e29b-41d4-a716-446655440000 sk-learn-compatible-estimators",
    ],
)
def test_ordinary_labels_are_left_alone(text):
    assert mask(text) == text


def test_backups_of_secret_files_are_secret():
    policy = Policy(Settings())
    backups = [".env~", ".env.bak", "a/.ENV~", "#.env#", "..env.swp", ".env-old", ".env copy", ".env.~2~"]
    backups += ["tls/site.pem.orig", "id_rsa.bak~", ".id_rsa.swp"]
    assert [name for name in backups if not policy.is_secret(name.encode())] == []
    others = ["env~", "main.py.bak", "id_rsa.pub", "id_rsa.pub~", "~", ".bak", ".environment"]
    assert [name for name in others if policy.is_secret(name.encode())] == []
